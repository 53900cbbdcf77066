"""Block-quantised weights: their formats, and how each back end decodes them. The matmuls belong to the ops."""
