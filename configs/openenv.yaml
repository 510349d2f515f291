# GRPO against an OpenEnv server. It needs the extra `hetsuite[openenv]`.
# Start the server first: python served/server.py
recipe: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: served/games.jsonl
environment: served/client.py:Session
max_concurrent_episodes: 8 # as many as the server has sessions
max_turns: 3
output_dir: runs/openenv

global_batch_size: 64
num_generations: 8
max_completion_length: 64
temperature: 1.0
beta: 0

train_iters: 4
lr: 2e-5
logging_steps: 1
log_completions: true
