"""The heads' arithmetic on plain tensors: in torch (the reference), in Numba (`cpu`) and in Triton (`gpu`)."""
