"""Conv-4's operations for float32 on the CPU, in Numba."""
