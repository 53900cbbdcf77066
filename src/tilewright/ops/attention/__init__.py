"""FlashAttention, with GQA, a paged KV cache and split-KV, and the merge of partial results."""

from tilewright.ops._common.dispatch import kernels
from tilewright.ops._common.fast_path import fast_path
from tilewright.ops._common.operands import autocast, common_backend
from tilewright.ops.attention import contract
from tilewright.spec import Tensor

__all__ = ["attention", "attention_packed", "merge_attention", "merge_partials"]


@fast_path
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: int | None = None,
    softcap: float | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
    kv_start: Tensor | None = None,
    kv_len: Tensor | None = None,
    q_start: Tensor | None = None,
    block_table: Tensor | None = None,
    splits: int | None = None,
    return_lse: bool = False,
) -> Tensor:
    """softmax(scale * q·k) v, for q of (batch, q_len, heads, dim) and k, v of (batch, kv, kv_heads, dim).

    The head size of v, and so of the output, may differ from that of q and k. For inference, k and v may be fp8.
    The valid keys are `kv_start <= j < kv_len`, and query i stands at `p = q_start + i`, where `q_start` is by
    default `kv_len - q_len`. `causal` keeps `j <= p`, and `window` also `j > p - window`. With `block_table` of
    (batch, pages), k and v are (pool, page_size, kv_heads, dim). Returns the output, or with `return_lse` also the
    natural log of each softmax's sum, as float32 (batch, q_len, heads). docs/attention.md has the rest.
    """
    backend = common_backend("attention", q, k, v, optional=(sinks, kv_start, kv_len, q_start, block_table))
    q, k, v = autocast(q, k, v)
    contract.check_arrays(q, k, v, sinks, kv_start, kv_len, q_start, block_table, causal)
    options = contract.check_options("attention", q, causal, window, softcap, scale)
    out, lse = kernels("attention", backend).attend(
        q, k, v, sinks, kv_start, kv_len, q_start, block_table, *options, contract.check_splits(splits)
    )
    return (out, lse) if return_lse else out


@fast_path
def attention_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    max_q_len: int,
    max_kv_len: int,
    *,
    causal: bool = False,
    window: int | None = None,
    softcap: float | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
    block_table: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor:
    """`attention` for sequences laid end to end: q is (queries, heads, dim), and k and v are (keys, kv_heads, dim).

    Sequence i has the queries `q_offsets[i]:q_offsets[i + 1]`, and its keys likewise. It may be empty, and `max_q_len`
    and `max_kv_len` may be loose. Rows of no sequence give 0, with `lse = -inf` and gradient 0.

    With `block_table` of (sequences, pages), k and v are (pool, page_size, kv_heads, dim), as in `attention`, and only
    the differences of `kv_offsets` count: they are the sequences' lengths. That form is for inference.
    """
    backend = common_backend("attention_packed", q, k, v, q_offsets, kv_offsets, optional=(sinks, block_table))
    q, k, v = autocast(q, k, v)
    packing = contract.Packing(q_offsets, kv_offsets, max_q_len, max_kv_len)
    packing = contract.check_packed(q, k, v, sinks, packing, block_table)
    options = contract.check_options("attention_packed", q, causal, window, softcap, scale)
    if block_table is None:
        out, lse = kernels("attention", backend).attend_packed(q, k, v, sinks, *packing, *options)
    else:
        out, lse = kernels("attention", backend).attend_packed_pages(q, k, v, sinks, block_table, *packing, *options)
    return (out, lse) if return_lse else out


@fast_path
def merge_attention(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Attention over the union of the parts' keys, from `outs` of (parts, ..., dim) and `lses` of (parts, ...).

    A part with `lse = -inf` is ignored, whatever it holds.
    """
    backend = common_backend("merge_attention", outs, lses)
    contract.check_merge("merge_attention", outs=outs, lses=lses)
    return kernels("attention", backend).merge(outs, lses, None)


@fast_path
def merge_partials(accs: Tensor, maxes: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
    """As `merge_attention`, from the online softmax's state: `acc = Σ e^(s-max) v` and `sum = Σ e^(s-max)`.

    A part with `sum = 0` is ignored, whatever it holds.
    """
    backend = common_backend("merge_partials", accs, maxes, sums)
    contract.check_merge("merge_partials", accs=accs, maxes=maxes, sums=sums)
    return kernels("attention", backend).merge(accs, maxes, sums)
