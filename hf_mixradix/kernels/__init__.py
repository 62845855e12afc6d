"""The arithmetic of a tree, on plain tensors: in torch (the reference), in Numba for CPUs and in Triton for GPUs."""
