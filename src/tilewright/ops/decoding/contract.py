"""What the decoding ops accept."""

from tilewright.ops._common.operands import require_axes, require_count, require_dtype, require_shape
from tilewright.runtime.faults import Fault
from tilewright.spec import Tensor, ceil_div

MAX_LOGPROBS = 20
# Tokens in one word of a mask.
MASK_BITS = 32

INPUT_FAULT = Fault("input_tokens: a token refers past the end of previous")
ADJUST_FAULT = Fault("adjust_logits: a slot is neither -1 nor a line of counts")
COMMIT_FAULT = Fault("commit_tokens: a token is outside the vocabulary, or a slot is neither -1 nor a line of state")
LOGPROBS_FAULT = Fault("top_logprobs: a token is neither -1 nor in the vocabulary")


def check_input(given: Tensor, previous: Tensor) -> None:
    require_dtype("input_tokens", "int32", given=given, previous=previous)
    require_axes("input_tokens", "rows", previous=previous)


def check_adjust(
    logits: Tensor,
    slots: Tensor | None,
    counts: Tensor | None,
    bias: Tensor | None,
    penalties: Tensor | None,
    mask: Tensor | None,
) -> None:
    op = "adjust_logits"
    rows, vocab = _check_logits(op, logits)
    _require_together(op, slots=slots, counts=counts, bias=bias, penalties=penalties)
    require_dtype(op, "int32", slots=slots, counts=counts, mask=mask)
    require_dtype(op, "float32", bias=bias, penalties=penalties)
    require_shape(op, (rows,), slots=slots)
    require_shape(op, (rows, 3), penalties=penalties)
    require_shape(op, (rows, ceil_div(vocab, MASK_BITS)), mask=mask)
    if counts is not None:
        require_axes(op, "lines, vocab", counts=counts)
        require_shape(op, (counts.shape[0], vocab), counts=counts, bias=bias)


def check_commit(logits: Tensor, tokens: Tensor, dst: Tensor, slots: Tensor | None, state: Tensor | None) -> None:
    op = "commit_tokens"
    rows, vocab = _check_logits(op, logits)
    _require_together(op, slots=slots, state=state)
    require_dtype(op, "int32", tokens=tokens, dst=dst, slots=slots, state=state)
    require_shape(op, (rows,), tokens=tokens, slots=slots)
    if dst.ndim != 1 or dst.shape[0] < rows:
        raise ValueError(f"{op}: dst must have one axis and room for {rows} tokens, got shape {tuple(dst.shape)}")
    if state is not None:
        require_axes(op, "lines, vocab", state=state)
        require_shape(op, (state.shape[0], vocab), state=state)


def check_logprobs(logits: Tensor, tokens: Tensor, count: int) -> None:
    op = "top_logprobs"
    rows, vocab = _check_logits(op, logits)
    require_dtype(op, "int32", tokens=tokens)
    require_shape(op, (rows,), tokens=tokens)
    require_count(op, "count", count, least=0)
    if count > min(MAX_LOGPROBS, vocab):
        raise ValueError(f"{op}: count must be at most {min(MAX_LOGPROBS, vocab)}, got {count}")


def _check_logits(op: str, logits: Tensor) -> tuple[int, int]:
    require_dtype(op, "float32", logits=logits)
    require_axes(op, "rows, vocab", logits=logits)
    rows, vocab = logits.shape
    if not 0 < vocab <= 2**24:
        raise ValueError(f"{op}: vocab must be from 1 to 2^24, got {vocab}")
    return rows, vocab


def _require_together(op: str, **operands: Tensor | None) -> None:
    missing = [name for name, x in operands.items() if x is None]
    if 0 < len(missing) < len(operands):
        raise ValueError(f"{op}: {', '.join(operands)} come together, but {missing[0]} is missing")
