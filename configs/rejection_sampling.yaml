# A whole recipe from your own file, on a CPU: rejection-sampling fine-tuning.
recipe: methods/rejection_sampling.py:rejection_sampling
based_on: grpo # whose rows, roles and keys it takes
plugin_args: {min_reward: 0.5}
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: arithmetic/prompts.jsonl
val_dataset: arithmetic/held_out.jsonl
reward_funcs: [arithmetic/reward.py:short_answer]
output_dir: runs/rejection_sampling

global_batch_size: 32 # completions: 4 prompts x 8
num_generations: 8
max_completion_length: 10
temperature: 1.0
beta: 0 # loads no reference model

train_iters: 6
lr: 2e-5
logging_steps: 1
