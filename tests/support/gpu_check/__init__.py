"""tools/gpu_check. catalogue.py lists its checks; each returns its figures, or raises."""
