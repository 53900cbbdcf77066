"""The quantised kernels of linear and moe."""

__all__: list[str] = []
