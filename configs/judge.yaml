# GRPO with a larger model as the judge of each answer, in a pool of its own.
recipe: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: arithmetic/prompts.jsonl
output_dir: runs/judge

reward_funcs: [judge]
judge_rubric: The answer gives the right result, and nothing else.

global_batch_size: 8 # completions: 2 prompts x 4
num_generations: 4
max_completion_length: 24
beta: 0
train_iters: 4
lr: 2e-5
logging_steps: 1
log_completions: true

# Add `slurm: {partition: ..., gpu_type: ...}` to each role to choose its hardware.
train: {gpus: 1}
judge:
  model: allenai/OLMo-2-0425-1B-Instruct # small enough for a CPU, but lenient: use a larger one
  gpus: 1
  max_completion_length: 128
