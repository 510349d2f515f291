"""The controller's process: checks, restarts, and the loop around a recipe."""
