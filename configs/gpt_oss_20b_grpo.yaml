# Real size: GRPO on gpt-oss-20b, its experts spread over each node, on 16 GPUs that train and sample in turn.
#
# Memory, as `hetsuite plan` estimates it:
#   train + rollout: 67 GiB per GPU, 559 GiB of host memory per node
recipe: grpo
model: openai/gpt-oss-20b # its MXFP4 experts are loaded, trained and saved as bfloat16
dataset: openai/gsm8k:main
split_dataset_ratio: 0.01
reward_funcs: [accuracy]
output_dir: runs/gpt_oss_20b_grpo

global_batch_size: 1024 # completions: 128 prompts x 8
num_generations: 8
max_length: 512 # of a prompt
max_completion_length: 4096
temperature: 1.0
beta: 0 # no reference model
lr: 1e-6
lr_decay_style: constant
train_iters: 300
save_steps: 50
save_total_limit: 3
logging_steps: 1

slurm: {time: 24:00:00, partition: train, gpu_type: h100} # `sinfo -o "%P %G"` lists your cluster's names
colocate_groups: [[train, rollout]] # what is not in use waits in host memory
train:
  gpus: 16
  tensor_model_parallel_size: 2
  expert_model_parallel_size: 8
  sequence_parallel: true
rollout:
  gpus: 16
  use_vllm: true # needs the `vllm` extra
  vllm_tensor_parallel_size: 2
  vllm_max_model_len: 4608
