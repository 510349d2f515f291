# GRPO with both roles on the same eight GPUs, taking turns through the pager.
recipe: grpo
model: Qwen/Qwen3-1.7B
chat_template_kwargs: {enable_thinking: false}
dataset: arithmetic/prompts.jsonl # replace it: GSM8K's train.jsonl works as it is
reward_funcs: [accuracy]
output_dir: runs/grpo

global_batch_size: 256 # completions: 32 prompts x 8
num_generations: 8
max_completion_length: 512
train_iters: 100
lr: 1e-6

colocate_groups: [[train, rollout]]
slurm: {time: 4:00:00} # add your account, partition and gpu_type
train: {gpus: 8}
rollout: {gpus: 8}
