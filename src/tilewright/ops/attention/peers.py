"""What a torch user would run instead. Only `tilewright bench` calls these."""

from collections.abc import Callable
from typing import Any

from tilewright.spec import Tensor


def sdpa(backend: str) -> Callable[..., Callable[[], Any]]:
    """One of torch's attention back ends, on operands in its own layout, with heads before positions."""

    def prepare(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Callable[[], Any]:
        import torch
        from torch.nn.attention import SDPBackend, sdpa_kernel

        q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))

        def run() -> Tensor:
            with sdpa_kernel(getattr(SDPBackend, backend)):
                return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)

        return run

    return prepare
