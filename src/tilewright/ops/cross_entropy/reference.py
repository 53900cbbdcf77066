__all__ = ["linear_cross_entropy"]
linear_cross_entropy = None  # placeholder
