# An example to copy and edit: HPE Slingshot. Each pool is a job step, and steps can talk only over the job's own VNI.
slurm:
  sbatch_options: --network=job_vni,single_node_vni
  srun_options: --network=job_vni,single_node_vni
  interface: hsn0
