"""Estimates of how long a step takes, and the settings that would waste less. docs/timing.md gives the method."""
