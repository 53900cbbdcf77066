"""WGSL kernels through wgpu. Importing this package, or `array`, does not import wgpu."""
