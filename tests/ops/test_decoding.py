import numpy as np
import pytest
import torch
from transformers.generation import logits_process

import tilewright as tw
from tilewright.ops.decoding import adjust_logits, commit_tokens, input_tokens, reference, top_logprobs

VOCAB = 75
LOGITS = 3 * np.random.default_rng(0).standard_normal((1, VOCAB), np.float32)
PROMPT, REPLY = [*range(10), 3], [8, 9, 9, *range(20, 30), 9, 21]


def ints(values, device):
    return tw.asarray(values, "int32", device=device)


def after_the_reply(device, penalties, bias):
    """The counts come from `commit_tokens`, as in the engine."""
    logits, slots, dst = tw.asarray(LOGITS, device=device), ints([0], device), ints([0], device)
    counts = ints(np.isin(np.arange(VOCAB), PROMPT)[None].astype(np.int32), device)
    for token in REPLY:
        commit_tokens(logits, ints([token], device), dst, slots=slots, state=counts)
    bias, penalties = (tw.asarray([x], "float32", device=device) for x in (bias, penalties))
    return tw.to_numpy(adjust_logits(logits, slots=slots, counts=counts, bias=bias, penalties=penalties))


def test_bias_and_repetition_penalty_are_those_of_transformers(device):
    bias = {2: 9.0, 9: -9.0, 40: 1.5}
    ids, scores = torch.tensor([PROMPT + REPLY]), torch.tensor(LOGITS)
    scores = logits_process.SequenceBiasLogitsProcessor({(token,): value for token, value in bias.items()})(ids, scores)
    expected = logits_process.RepetitionPenaltyLogitsProcessor(1.3)(ids, scores)
    ours = after_the_reply(device, [1.3, 0, 0], [bias.get(token, 0) for token in range(VOCAB)])
    np.testing.assert_allclose(ours, expected, rtol=1e-6)


def test_presence_and_frequency_penalties_count_only_the_reply(device):
    """OpenAI's definition: logit - times * frequency - (times > 0) * presence, over the tokens sampled so far."""
    times = np.bincount(REPLY, minlength=VOCAB)
    ours = after_the_reply(device, [1, 0.5, -0.125], [0] * VOCAB)
    np.testing.assert_allclose(ours, LOGITS - times * -0.125 - (times > 0) * 0.5, atol=1e-6)


def flagged(device, result):
    with pytest.raises(IndexError):
        tw.synchronize(device)
    return tw.to_numpy(result).tolist()


def test_a_bad_index_gives_no_token_and_spares_the_other_rows(kernel_device):
    on = kernel_device
    assert flagged(on, input_tokens(ints([4, -3, -2], on), ints([7], on))) == [4, -1, 7]

    logits, dst, counts = tw.zeros((3, VOCAB), device=on), ints([9, 9, 9], on), tw.zeros((2, VOCAB), "int32", device=on)
    commit_tokens(logits, ints([VOCAB, 1, 2], on), dst, slots=ints([0, 2, 1], on), state=counts)
    assert flagged(on, dst) == [-1, 1, 2]
    assert np.argwhere(tw.to_numpy(counts)).tolist() == [[1, 2]]

    values, ids = top_logprobs(logits, ints([3, VOCAB, -1], on), 1)
    assert flagged(on, ids) == [[3, 0], [-1, 0], [-1, 0]]
    assert np.argwhere(np.isnan(tw.to_numpy(values))).tolist() == [[1, 0]]


def test_a_recorded_step_feeds_on_its_own_tokens(device):
    """Each replay bans the tokens so far by a penalty, so they come best first."""

    def step(logits, given, sampled, slots, counts, bias, penalties):
        previous = input_tokens(given, sampled)
        tokens = tw.sample(adjust_logits(logits, slots=slots, counts=counts, bias=bias, penalties=penalties))
        commit_tokens(logits, tokens, sampled, slots=slots, state=counts)
        return previous, *top_logprobs(logits, tokens, 1)

    logits, bias, penalties = (tw.asarray(x, "float32", device=device) for x in (LOGITS, 0 * LOGITS, [[1, 99, 0]]))
    given, sampled, slots, counts = (ints(x, device) for x in ([-2], [0], [0], [[0] * VOCAB]))
    replay = tw.record(step, logits, given, sampled, slots, counts, bias, penalties)
    order, expected = np.argsort(-LOGITS[0]), torch.tensor(LOGITS[0]).log_softmax(-1).numpy()
    for rank in (1, 2):
        previous, values, ids = map(tw.to_numpy, replay())
        assert (previous.tolist(), ids.tolist()) == ([order[rank - 1]], [[order[rank], order[0]]])
        np.testing.assert_allclose(values, expected[ids], atol=1e-5)


@pytest.mark.parametrize("on", ["cpu", *(pytest.param(on, marks=pytest.mark.gpu) for on in ("cuda", "webgpu"))])
@pytest.mark.parametrize("vocab", [49155, 128256, 262144])
def test_a_real_vocabulary(on, vocab):
    rng = np.random.default_rng(0)
    logits, tokens = 3 * rng.standard_normal((5, vocab), np.float32), rng.integers(0, vocab, 5, np.int32)
    history = {
        "slots": np.int32([1, -1, 0, 1, -1]),
        "counts": rng.integers(0, 5, (2, vocab), np.int32),
        "bias": rng.standard_normal((2, vocab), np.float32),
        "penalties": np.float32([[1.2, 0.5, 0.25]] * 5),
        "mask": rng.integers(-(2**31), 2**31, (5, -(-vocab // 32)), np.int32),
    }
    adjusted = adjust_logits(tw.asarray(logits, device=on), **{k: tw.asarray(x, device=on) for k, x in history.items()})
    np.testing.assert_allclose(tw.to_numpy(adjusted), reference.adjust_logits(logits, **history), atol=1e-5)
    results = top_logprobs(adjusted, ints(tokens, on), 20)
    for ours, expected in zip(results, reference.top_logprobs(tw.to_numpy(adjusted), tokens, 20), strict=True):
        np.testing.assert_allclose(tw.to_numpy(ours), expected, rtol=0, atol=1e-5)
