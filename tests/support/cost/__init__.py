"""One rank of a real-size job on meta tensors, which have shapes but no memory. `tools/cost` is its command."""
