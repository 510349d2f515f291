"""Internal: everything that runs in the controller and the workers. The public API is `hetsuite`."""
