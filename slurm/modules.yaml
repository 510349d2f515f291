# An example to copy and edit: a cluster with environment modules, InfiniBand, and a partition for each kind of GPU.
slurm:
  account: my-project
  qos: normal
  time: 12:00:00
  partition: train
  gpu_type: h100
  modules: [gcc, cuda]
  interface: ib0
  env:
    NCCL_DEBUG: WARN
rollout:
  slurm: {partition: infer, gpu_type: a100}
