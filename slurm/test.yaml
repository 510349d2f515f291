# The cluster of slurm/test-cluster. Its GPUs are fake, so the workers use CPUs.
device: cpu
slurm: {partition: train, gpu_type: h100, interface: lo}
rollout:
  slurm: {partition: infer, gpu_type: a100}
teacher:
  slurm: {partition: infer, gpu_type: a100}
