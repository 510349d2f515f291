# Real size: GRPO on Qwen3-8B, with 8 GPUs that train while 16 others sample with vLLM.
#
# Memory, as `hetsuite plan` estimates it:
#   train: 64 GiB per GPU, 190 GiB of host memory per node
#   rollout: 71 GiB per GPU, 79 GiB of host memory per node
recipe: grpo
model: Qwen/Qwen3-8B
dataset: openai/gsm8k:main
split_dataset_ratio: 0.01
reward_funcs: [accuracy]
output_dir: runs/qwen3_8b_grpo

global_batch_size: 1024 # completions: 128 prompts x 8
num_generations: 8
max_length: 512 # of a prompt
max_completion_length: 4096
temperature: 1.0
max_lag: 1 # the next batch is sampled while this one trains
beta: 0.001
lr: 1e-6
lr_decay_style: constant
train_iters: 300
save_steps: 50
save_total_limit: 3
logging_steps: 1

slurm: {time: 24:00:00} # for every role; add your account
train:
  gpus: 8
  tensor_model_parallel_size: 2
  sequence_parallel: true
  overlap_grad_reduce: true
  max_tokens_per_microbatch: 6144
  slurm: {partition: train, gpu_type: h100} # `sinfo -o "%P %G"` lists your cluster's names
rollout:
  gpus: 16
  use_vllm: true # needs the `vllm` extra
  vllm_tensor_parallel_size: 2 # halves the time that the longest completion spends reading weights
  slurm: {partition: infer, gpu_type: h100}
