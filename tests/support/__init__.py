"""What the tests and tools/gpu_check share."""
