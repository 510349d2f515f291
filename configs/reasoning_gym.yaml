# GRPO on tasks that Reasoning Gym makes up. It needs the extra `hetsuite[gym]`.
recipe: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: gym/levels.jsonl
environment: gym/sums.py:Sums
output_dir: runs/reasoning_gym

global_batch_size: 32
num_generations: 8
max_completion_length: 12
temperature: 1.0
beta: 0

train_iters: 8
lr: 2e-5
logging_steps: 1
log_completions: true
