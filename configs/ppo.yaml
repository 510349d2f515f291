# PPO on the quick start's task, with a critic.
recipe: ppo
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: arithmetic/prompts.jsonl
val_dataset: arithmetic/held_out.jsonl
reward_funcs: [arithmetic/reward.py:short_answer]
output_dir: runs/ppo

global_batch_size: 32 # completions: 4 prompts x 8, which share their prompt's tokens
num_generations: 8
max_completion_length: 10
temperature: 1.0
num_ppo_epochs: 1

train_iters: 10
lr: 2e-5
critic_lr: 1e-5
lr_decay_style: constant
logging_steps: 1
