"""The convolution block: its PyTorch reference, and its Triton and Numba kernels."""
