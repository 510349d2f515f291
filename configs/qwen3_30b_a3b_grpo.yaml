# Real size: GRPO on Qwen3-30B-A3B, a pipeline stage to each node, on 32 GPUs that train and sample in turn.
#
# Memory, as `hetsuite plan` estimates it:
#   train + rollout: 67 GiB per GPU, 489 GiB of host memory per node
recipe: grpo
model: Qwen/Qwen3-30B-A3B
dataset: openai/gsm8k:main
split_dataset_ratio: 0.01
reward_funcs: [accuracy]
output_dir: runs/qwen3_30b_a3b_grpo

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
  gpus: 32
  pipeline_model_parallel_size: 4 # so experts' tokens and all gradients stay inside a node
  decoder_first_pipeline_num_layers: 11 # it holds four microbatches at once
  decoder_last_pipeline_num_layers: 11 # the head costs as much as two layers
  expert_model_parallel_size: 2
rollout:
  gpus: 32
  use_vllm: true # needs the `vllm` extra
  vllm_tensor_parallel_size: 4
