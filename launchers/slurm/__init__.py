"""Asking Slurm about the cluster, and sizing and checking a request."""
