# GRPO with images on a CPU: a small vision-language model learns to name a picture's colour and shape.
recipe: grpo
model: HuggingFaceTB/SmolVLM-256M-Instruct
# One tile of 256 pixels in place of 17 of 512, which is enough for these pictures.
processor_kwargs: {do_image_splitting: false, size: {longest_edge: 256}, max_image_size: {longest_edge: 256}, image_seq_len: 16}
dataset: shapes/prompts.jsonl
val_dataset: shapes/held_out.jsonl
reward_funcs: [shapes/reward.py:names_both]
output_dir: runs/shapes

global_batch_size: 32 # completions: 4 prompts x 8
num_generations: 8
max_completion_length: 12
temperature: 1.0
beta: 0

train_iters: 8
lr: 2e-5
lr_decay_style: linear
logging_steps: 1
log_completions: true
