"""The "cpu" device: NumPy arrays, and kernels that numba compiles. Only a kernel's first compile imports numba."""
