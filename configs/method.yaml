# GRPO with your own advantages, loss, filter and curriculum, on a CPU. Keep the hooks that you need.
recipe: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: arithmetic/prompts.jsonl
val_dataset: arithmetic/held_out.jsonl
reward_funcs: [arithmetic/reward.py:short_answer]
output_dir: runs/method

advantage_estimator: methods/hooks.py:above_the_median
policy_loss: methods/hooks.py:smooth_trust_region
group_filter: methods/hooks.py:not_yet_solved
curriculum: methods/hooks.py:HardestFirst
plugin_args: {width: 0.2} # each hook may take this as `args`

global_batch_size: 16 # completions: 2 prompts x 8
num_generations: 8
num_iterations: 2 # two steps on each batch, so that the ratio moves
max_completion_length: 10
temperature: 1.0
beta: 0

train_iters: 12
lr: 1e-5
logging_steps: 1
