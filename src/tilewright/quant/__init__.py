"""Block-quantised weights: their formats, packing and encoding. The kernels that read them belong to the ops."""
