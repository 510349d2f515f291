"""Losses in pure torch. They know nothing of Megatron, ranks or devices."""
