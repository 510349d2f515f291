"""The memory that a run will need, from its config alone. docs/memory.md gives the method."""
