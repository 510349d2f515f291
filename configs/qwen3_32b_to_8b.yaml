# Real size: Qwen3-32B distilled into Qwen3-8B on the student's own samples, in three pools of 8, 4 and 4 GPUs.
#
# Memory, as `hetsuite plan` estimates it:
#   train: 63 GiB per GPU, 194 GiB of host memory per node
#   rollout: 71 GiB per GPU, 32 GiB of host memory per node
#   teacher: 38 GiB per GPU, 44 GiB of host memory per node
recipe: gkd
model: Qwen/Qwen3-8B
dataset: openai/gsm8k:main
split_dataset_ratio: 0.01
output_dir: runs/qwen3_32b_to_8b

lmbda: 1 # every step trains on the student's samples, so the rows need only prompts
beta: 1 # KL(student, teacher), over the whole vocabulary
global_batch_size: 256
max_length: 512 # of a prompt
max_completion_length: 4096
temperature: 1.0
lr: 5e-6
lr_warmup_iters: 10
train_iters: 200
save_steps: 50
save_total_limit: 3
logging_steps: 1

slurm: {time: 12:00:00} # for every role; add your account
train:
  gpus: 8
  tensor_model_parallel_size: 2
  sequence_parallel: true
  overlap_grad_reduce: true
  slurm: {partition: train, gpu_type: h100} # `sinfo -o "%P %G"` lists your cluster's names
rollout:
  gpus: 4
  use_vllm: true # needs the `vllm` extra
  slurm: {partition: infer, gpu_type: h100}
teacher:
  model: Qwen/Qwen3-32B
  gpus: 4
  tensor_model_parallel_size: 2
  slurm: {partition: infer, gpu_type: h100}
