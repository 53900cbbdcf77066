__all__ = ["Field"]
Field = None  # placeholder
