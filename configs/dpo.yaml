# Direct preference optimisation: prefer an answer to a refusal.
recipe: dpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: arithmetic/pairs.jsonl
split_dataset_ratio: 0.2
output_dir: runs/dpo

loss_type: sigmoid # or ipo, hinge
beta: 0.1
global_batch_size: 8 # pairs
train_iters: 8
lr: 2e-5
logging_steps: 1
