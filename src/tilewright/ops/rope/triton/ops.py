"""`rope`, `write_kv` and `rope_and_cache` on Triton. Each is one launch of the same kernel."""

import torch

from tilewright.ops._common.operands import refuse_float64
from tilewright.ops.rope.contract import Cache, query_heads
from tilewright.ops.rope.triton.rope import Heads, Rotation, launch_heads
from tilewright.runtime.outputs import new_output


def rotate(
    x: torch.Tensor, positions: torch.Tensor, inv_freq: torch.Tensor, interleaved: bool, scale: float, reverse: bool
) -> torch.Tensor:
    """With `reverse`, turn the other way, which is the derivative."""
    refuse_float64("rope", x, inv_freq)
    y = new_output(x, x.shape)
    if y.numel():
        launch_heads(
            "rope", positions, Rotation(inv_freq, interleaved, scale, -scale if reverse else scale), Heads(x), y
        )
    return y


def write(
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    positions: torch.Tensor,
    block_table: torch.Tensor | None,
) -> None:
    refuse_float64("write_kv", k, v, k_cache, v_cache)
    cache = Cache(k_cache, v_cache, block_table)
    cache.require_separate("write_kv", k=k, v=v, positions=positions)
    launch_heads("write_kv", positions, Rotation(), k=Heads(k), v=Heads(v), cache=cache)


def rotate_and_write(
    qkv: torch.Tensor,
    positions: torch.Tensor,
    inv_freq: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    block_table: torch.Tensor | None,
    q_weight: torch.Tensor | None,
    q_eps: float | None,
    q_weight_offset: float,
    k_weight: torch.Tensor | None,
    k_eps: float | None,
    k_weight_offset: float,
    interleaved: bool,
    scale: float,
) -> torch.Tensor:
    op, cache = "rope_and_cache", Cache(k_cache, v_cache, block_table)
    refuse_float64(op, qkv, inv_freq, k_cache, v_cache, q_weight, k_weight)
    weights = {"q_norm.weight": q_weight, "k_norm.weight": k_weight}
    cache.require_separate(op, qkv=qkv, positions=positions, inv_freq=inv_freq, **weights)
    heads, (kv_heads, dim) = query_heads(qkv, k_cache), k_cache.shape[2:]
    q, k, v = qkv.view(*qkv.shape[:2], heads + 2 * kv_heads, dim).split_with_sizes((heads, kv_heads, kv_heads), 2)
    q_out = new_output(qkv, q.shape)
    launch_heads(
        op, positions, Rotation(inv_freq, interleaved, scale, scale),
        Heads(q, q_weight, q_eps, q_weight_offset), q_out,
        Heads(k, k_weight, k_eps, k_weight_offset), Heads(v), cache,
    )  # fmt: skip
    return q_out
