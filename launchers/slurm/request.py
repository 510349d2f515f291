from launchers.slurm.checks import check_request

__all__ = ["check_request"]
