# GRPO on your own agent, through an OpenAI-compatible endpoint. It needs the extra `hetsuite[agents]`.
recipe: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: arithmetic/prompts.jsonl
val_dataset: arithmetic/held_out.jsonl
agent: agents/two_tries.py:two_tries # or, with a larger model, agents/with_smolagents.py:solve
output_dir: runs/agent

global_batch_size: 16 # episodes: 2 prompts x 8
num_generations: 8
max_completion_length: 24 # the tokens that the model samples in a whole episode
temperature: 1.0
beta: 0

train_iters: 8
lr: 2e-5
lr_decay_style: linear
logging_steps: 1
log_completions: true
