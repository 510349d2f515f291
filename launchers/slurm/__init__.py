"""Asking Slurm about the cluster, sizing and writing a request, and checking it (checks.py)."""
