# KTO: learn from single answers, each marked good or bad.
recipe: kto
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: arithmetic/verdicts.jsonl
split_dataset_ratio: 0.2
output_dir: runs/kto

beta: 0.1
global_batch_size: 8 # answers
train_iters: 8
lr: 2e-5
logging_steps: 1
