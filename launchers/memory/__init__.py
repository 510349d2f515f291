"""The memory that a run will need, from its config and its models' config.json. docs/memory.md gives the method."""

from launchers.memory.host import host_bytes

__all__ = ["host_bytes"]
