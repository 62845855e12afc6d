"""Triton kernels for CUDA GPUs. They are opt-in; see `kernels.devices`."""
