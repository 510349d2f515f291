# Supervised fine-tuning: learn to answer sums in one set form.
recipe: sft
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: arithmetic/chats.jsonl
split_dataset_ratio: 0.2
output_dir: runs/sft

global_batch_size: 8 # conversations
train_iters: 8
lr: 5e-5
logging_steps: 1
