"""Weights under their Hugging Face names: files, shards and the stream between layouts."""
