# A reward model, which loads as a transformers sequence classifier.
recipe: rm
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: arithmetic/pairs.jsonl
split_dataset_ratio: 0.2
output_dir: runs/rm

center_rewards_coefficient: 0.01 # keeps the scores around zero
global_batch_size: 8 # pairs
train_iters: 8
lr: 2e-5
logging_steps: 1
