"""Starting a pool's workers: as child processes, or with srun."""
