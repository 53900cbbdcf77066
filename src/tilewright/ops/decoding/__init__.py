"""What the engine does around sampling, on the device, so that a step reads nothing back. None of it is public.

`logits` is float32 `(rows, vocab)`, and every integer array is int32. An index out of range raises IndexError.
"""

from tilewright.ops._common.dispatch import kernels
from tilewright.ops._common.fast_path import fast_path
from tilewright.ops._common.operands import common_backend
from tilewright.ops.decoding import contract
from tilewright.spec import Tensor

__all__ = ["adjust_logits", "commit_tokens", "input_tokens", "top_logprobs"]


@fast_path
def input_tokens(given: Tensor, previous: Tensor) -> Tensor:
    """`given` where it is at least -1, and else `previous[-2 - given]`: a token that the host has not seen yet."""
    backend = common_backend("input_tokens", given, previous)
    contract.check_input(given, previous)
    return kernels("decoding", backend).resolve(given, previous)


@fast_path
def adjust_logits(
    logits: Tensor,
    *,
    slots: Tensor | None = None,
    counts: Tensor | None = None,
    bias: Tensor | None = None,
    penalties: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """New logits, after the bias, the penalties and the mask, in that order.

    `slots` names each row's line in `counts` and `bias`, both `(lines, vocab)`; -1 leaves the row without either.
    A count is twice the token's times in the reply, plus 1 if the prompt has it. `penalties` is `(rows, 3)`.
    Repetition divides the positive logit of a token in the prompt or reply, and multiplies a negative one.
    Presence is subtracted once for a token in the reply, and frequency for each time that it is there.

    `mask` is `(rows, ceil(vocab / 32))`. Token t gets -inf if bit `t % 32` of word `t // 32` is 0.
    """
    backend = common_backend("adjust_logits", logits, optional=(slots, counts, bias, penalties, mask))
    contract.check_adjust(logits, slots, counts, bias, penalties, mask)
    return kernels("decoding", backend).adjust(logits, slots, counts, bias, penalties, mask)


@fast_path
def commit_tokens(
    logits: Tensor, tokens: Tensor, dst: Tensor, *, slots: Tensor | None = None, state: Tensor | None = None
) -> None:
    """`dst[r] = tokens[r]`, or -1 where that token's logit is NaN. The rest of a longer `dst` stays.

    `state` is the `counts` of `adjust_logits`: `state[slots[r], tokens[r]] += 2`. Slots are distinct, or -1 for none.
    """
    backend = common_backend("commit_tokens", logits, tokens, dst, optional=(slots, state))
    contract.check_commit(logits, tokens, dst, slots, state)
    kernels("decoding", backend).commit(logits, tokens, dst, slots, state)


@fast_path
def top_logprobs(logits: Tensor, tokens: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Log-softmax values and their tokens, both `(rows, 1 + count)`: `tokens[r]`, and then the `count` likeliest.

    Those come best first, ties to the lower index, and NaN last. Token -1 gives 0.0. A row with a NaN or +inf,
    or with nothing above -inf, has no softmax: its values are NaN.
    """
    backend = common_backend("top_logprobs", logits, tokens)
    contract.check_logprobs(logits, tokens, count)
    return kernels("decoding", backend).logprobs(logits, tokens, int(count))
