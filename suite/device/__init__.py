"""GPUs and CPUs: the device, its kernels, the pager and the collective groups."""
