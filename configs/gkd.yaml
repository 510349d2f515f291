# Distillation from a larger model into a smaller one, with each of the three roles in a pool of its own.
recipe: gkd
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: arithmetic/chats.jsonl
split_dataset_ratio: 0.1
output_dir: runs/gkd

lmbda: 0.5 # half the steps train on the student's own samples
beta: 0.5
max_completion_length: 32
global_batch_size: 8
train_iters: 10
lr: 5e-5
logging_steps: 1

# Add `slurm: {partition: ..., gpu_type: ...}` to each role to choose its hardware.
train: {gpus: 1}
rollout: {gpus: 1}
teacher: {gpus: 1, model: HuggingFaceTB/SmolLM2-360M-Instruct}
