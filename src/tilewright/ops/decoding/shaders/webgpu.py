"""Launches the decoding shaders."""

from pathlib import Path
from typing import NamedTuple

from tilewright.ops.decoding import contract
from tilewright.runtime.outputs import new_output
from tilewright.runtime.rules import launch_rule
from tilewright.runtime.shader.array import Array
from tilewright.runtime.webgpu.launch import Operand, launch
from tilewright.spec import ceil_div, clamp, next_power_of_two

_INPUT, _ADJUST, _COMMIT, _SPLIT_SUMS, _MERGE_SPLITS = (
    Path(__file__).with_name(f"{name}.wgsl")
    for name in ("input_tokens", "adjust_logits", "commit_tokens", "split_sums", "merge_splits")
)
_TOKEN_THREADS = 64
# Their heads take 8 KB of workgroup memory.
_MAX_SPLITS = 1024


class LogprobsConfig(NamedTuple):
    threads: int
    steps: int  # of four logits, that a thread takes in a split


@launch_rule("webgpu.top_logprobs")
def logprobs_config(vocab: int) -> LogprobsConfig:
    threads = 64
    return LogprobsConfig(threads, steps=max(ceil_div(vocab, 4 * threads * _MAX_SPLITS), 8))


def resolve(given: Array, previous: Array) -> Array:
    tokens = new_output(given, given.shape)
    launch(
        _INPUT,
        ceil_div(given.size, _TOKEN_THREADS),
        reads={"given": given, "previous": previous},
        writes={"tokens": tokens},
        constants={"THREADS": _TOKEN_THREADS},
        params={"count": given.size, "previous_count": previous.size},
        fault=contract.INPUT_FAULT,
    )
    return tokens


def adjust(
    logits: Array,
    slots: Array | None,
    counts: Array | None,
    bias: Array | None,
    penalties: Array | None,
    mask: Array | None,
) -> Array:
    adjusted, (rows, vocab) = new_output(logits, logits.shape), logits.shape
    threads = clamp(next_power_of_two(ceil_div(vocab, 4)), 32, 256)
    blocks = ceil_div(vocab, 4 * threads)
    launch(
        _ADJUST,
        rows * blocks,
        reads={
            "logits": Operand(logits, 4, vocab, raw=True),
            "slots": slots,
            "counts": Operand(counts, 4, vocab),
            "bias": Operand(bias, 4, vocab, raw=True),
            "penalties": penalties,
            "mask": Operand(mask, raw=True),
        },
        writes={"adjusted": Operand(adjusted, 4, vocab, raw=True)},
        constants={"THREADS": threads, "VOCAB": vocab, "BLOCKS": blocks, "MASK_BITS": contract.MASK_BITS},
        params={"lines": 0 if counts is None else counts.shape[0]},
        fault=contract.ADJUST_FAULT,
    )
    return adjusted


def commit(logits: Array, tokens: Array, dst: Array, slots: Array | None, state: Array | None) -> None:
    rows, vocab = logits.shape
    launch(
        _COMMIT,
        ceil_div(rows, _TOKEN_THREADS),
        reads={"logits": logits, "tokens": tokens, "slots": slots},
        writes={"dst": dst, "state": state},
        constants={"THREADS": _TOKEN_THREADS},
        params={"rows": rows, "vocab": vocab, "lines": 0 if state is None else state.shape[0]},
        fault=contract.COMMIT_FAULT,
    )


def logprobs(logits: Array, tokens: Array, count: int) -> tuple[Array, Array]:
    rows, vocab = logits.shape
    threads, steps = logprobs_config(vocab)
    split_size = 4 * threads * steps
    num_splits = ceil_div(vocab, split_size)
    constants = {"THREADS": threads, "VOCAB": vocab, "SPLITS": num_splits, "SPLIT_SIZE": split_size}
    reads = {"logits": Operand(logits, 4, vocab)}
    splits = {"splits": Operand(new_output(logits, (rows, num_splits, 2), "int32"), raw=True)}
    values, ids = (new_output(logits, (rows, 1 + count), dtype) for dtype in ("float32", "int32"))
    launch(_SPLIT_SUMS, rows * num_splits, reads=reads, writes=splits, constants=constants)
    launch(
        _MERGE_SPLITS,
        rows,
        reads={**reads, **splits, "tokens": tokens},
        writes={"values": Operand(values, raw=True), "ids": ids},
        constants=constants,
        params={"count": count},
        fault=contract.LOGPROBS_FAULT,
    )
    return values, ids
