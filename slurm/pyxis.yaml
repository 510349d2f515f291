# An example to copy and edit: Pyxis starts the workers in an image that has hetsuite installed.
slurm:
  gpu_request: gpus-per-node
  srun_options:
    - --container-image=/scratch/images/hetsuite.sqsh
    - --container-mounts=/scratch:/scratch
    - --container-mount-home
  python: python3
