"""WGSL kernels through wgpu or Dawn. Importing this package imports neither."""
