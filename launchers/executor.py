"""A job that version 0.1.0 queued names its body by this path, and may start or requeue after an upgrade."""

from launchers.submit.executor import _batch_step

__all__ = ["_batch_step"]
