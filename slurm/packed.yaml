# For a site without heterogeneous jobs or requeueing, whose compute nodes cannot reach the login node.
slurm:
  pack: true
  requeue: false
  shell_on_node: true
