# GRPO in an environment with state, on a CPU: a small model learns to keep track of a key.
recipe: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: keys/games.jsonl
val_dataset: keys/held_out.jsonl
environment: keys/game.py:KeyGame
system: Play a game.
output_dir: runs/key_game

global_batch_size: 16 # episodes: 2 prompts x 8
num_generations: 8
max_completion_length: 80 # a whole episode's, with the environment's questions
temperature: 1.0
beta: 0

train_iters: 8
lr: 2e-5
lr_decay_style: linear
logging_steps: 1
log_completions: true
