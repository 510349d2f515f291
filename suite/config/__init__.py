"""Typed settings, read from YAML and checked without torch."""
