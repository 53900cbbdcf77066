"""Launches the decoding shaders."""

from pathlib import Path

from tilewright.ops.decoding import contract
from tilewright.runtime.outputs import new_output
from tilewright.runtime.shader.array import Array
from tilewright.runtime.webgpu.launch import launch
from tilewright.spec import ceil_div

_INPUT, _COMMIT = (Path(__file__).with_name(f"{name}.wgsl") for name in ("input_tokens", "commit_tokens"))
_TOKEN_THREADS = 64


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
