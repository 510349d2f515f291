"""Internal: the command line, and the ways to start a run. The public API is `hetsuite`."""
