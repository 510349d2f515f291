# Continued pre-training of a base model on plain text.
recipe: pretrain
model: HuggingFaceTB/SmolLM2-135M
dataset: arithmetic/texts.jsonl
split_dataset_ratio: 0.2
output_dir: runs/pretrain

global_batch_size: 8 # documents
train_iters: 8
lr: 5e-5
logging_steps: 1
