# Real size: Qwen3-32B distilled into Qwen3-8B on the student's own samples, in three pools of 4, 8 and 4 GPUs.
#
# Memory, as `hetsuite plan` estimates it:
#   train: 51 GiB per GPU, 261 GiB of host memory per node
#   rollout: 71 GiB per GPU, 79 GiB of host memory per node
#   teacher: 38 GiB per GPU, 120 GiB of host memory per node
recipe: gkd
model: Qwen/Qwen3-8B
dataset: openai/gsm8k:main
split_dataset_ratio: 0.01
output_dir: runs/qwen3_32b_to_8b

lmbda: 1 # every step trains on the student's samples, so the rows need only prompts
beta: 1 # KL(student, teacher), over the whole vocabulary
global_batch_size: 512
max_length: 512 # of a prompt
max_completion_length: 4096
temperature: 1.0
max_lag: 2 # one batch is sampled, one is read by the teacher and one trains, all at once
lr: 5e-6
lr_warmup_iters: 10
train_iters: 200
save_steps: 50
save_total_limit: 3
logging_steps: 1

slurm: {time: 12:00:00} # for every role; add your account
train:
  gpus: 4
  tensor_model_parallel_size: 4
  sequence_parallel: true
  overlap_grad_reduce: true
  slurm: {partition: train, gpu_type: h100} # `sinfo -o "%P %G"` lists your cluster's names
rollout:
  gpus: 8
  use_vllm: true # needs the `vllm` extra
  vllm_tensor_parallel_size: 2 # halves the time that the longest completion spends reading weights
  slurm: {partition: infer, gpu_type: h100}
teacher:
  model: Qwen/Qwen3-32B
  gpus: 4
  tensor_model_parallel_size: 2
  slurm: {partition: infer, gpu_type: h100}
