# GRPO with a tool, on a CPU: a small model learns to ask a calculator and to report its result.
recipe: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: arithmetic/products.jsonl # each prompt shows one worked call, which a model trained on tools would not need
split_dataset_ratio: 0.05
tools: [calculator/tools.py:calculator]
max_turns: 2
reward_funcs: [accuracy]
output_dir: runs/calculator

global_batch_size: 16 # episodes: 2 prompts x 8
num_generations: 8
max_completion_length: 96 # a whole episode's, with the tool's replies
temperature: 1.0
beta: 0

train_iters: 4
lr: 1e-5
lr_decay_style: linear
logging_steps: 1
log_completions: true
