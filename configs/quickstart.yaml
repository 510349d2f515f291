# GRPO on a CPU in a few minutes: a small model learns to answer sums directly.
recipe: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: arithmetic/prompts.jsonl
val_dataset: arithmetic/held_out.jsonl
reward_funcs: [arithmetic/reward.py:short_answer]
output_dir: runs/quickstart

global_batch_size: 48 # completions: 6 prompts x 8
num_generations: 8
max_completion_length: 10
temperature: 1.0
beta: 0

train_iters: 12
lr: 2e-5
lr_decay_style: linear
logging_steps: 1
log_completions: true
