"""What a torch user would run instead. Only `tilewright bench` calls these."""

from collections.abc import Callable
from typing import Any

from tilewright.ops.attention import attention
from tilewright.spec import Tensor, ceil_div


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


def flex(q: Tensor, k: Tensor, v: Tensor, window: int, **_: Any) -> Callable[[], Any]:
    """Compiled FlexAttention, with a causal window whose block mask is made beforehand."""
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def keeps(_item: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key > query - window)

    mask = create_block_mask(keeps, None, None, q.shape[1], k.shape[1], device=q.device)
    q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    compiled = torch.compile(flex_attention, dynamic=False)
    return lambda: compiled(q, k, v, block_mask=mask, enable_gqa=True)


def contiguous(
    q: Tensor, k: Tensor, v: Tensor, block_table: Tensor, kv_len: Tensor, **options: Any
) -> Callable[[], Any]:
    """Our own attention, on the same keys gathered out of their pages beforehand."""
    k, v = (x[block_table].flatten(1, 2) for x in (k, v))
    return lambda: attention(q, k, v, kv_len=kv_len, **options)


def contiguous_step(
    q: Tensor, k: Tensor, v: Tensor, block_table: Tensor, q_offsets: Tensor, kv_offsets: Tensor, **_: Any
) -> Callable[[], Any]:
    """A packed step as two such calls: for its decodes, and for its last sequence, which is the one chunk."""
    decodes, kv_len, calls = int(q_offsets[-2]), kv_offsets.diff(), []
    for queries, rows in (q[:decodes, None], slice(decodes)), (q[None, decodes:], slice(decodes, None)):
        pages = ceil_div(int(kv_len[rows].max()), k.shape[1])
        calls.append(contiguous(queries, k, v, block_table[rows, :pages], kv_len[rows], causal=True))
    return lambda: [call() for call in calls]
