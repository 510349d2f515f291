# GRPO as a heterogeneous Slurm job: training and sampling each on their own hardware.
recipe: grpo
model: Qwen/Qwen3-8B
chat_template_kwargs: {enable_thinking: false}
dataset: arithmetic/prompts.jsonl # replace it: GSM8K's train.jsonl works as it is
reward_funcs: [accuracy]
output_dir: runs/grpo_apart

global_batch_size: 256 # completions: 32 prompts x 8
num_generations: 8
max_completion_length: 512
train_iters: 100
lr: 1e-6

slurm: {time: 12:00:00} # for every role; add your account
train:
  gpus: 8
  tensor_model_parallel_size: 2
  sequence_parallel: true
  slurm: {partition: train, gpu_type: h100} # `sinfo -o "%P %G"` lists your cluster's names
rollout:
  gpus: 4
  slurm: {partition: infer, gpu_type: a100}
