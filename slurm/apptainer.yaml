# An example to copy and edit: workers run in an Apptainer image that has hetsuite installed.
slurm:
  prefix: apptainer exec --nv --bind /scratch /scratch/images/hetsuite.sif
  python: python3
