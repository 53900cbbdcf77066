import math

import numpy as np
import pytest
import torch
from transformers.generation import logits_process

import tilewright as tw
from tilewright.ops.sampling import sample_rows
from tilewright.ops.sampling.reference import filtered_gaps

FILTERS = [
    {},
    {"top_k": 5},
    {"top_p": 0.7},
    {"min_p": 0.2},
    {"top_k": 9, "top_p": 0.8},
    {"top_k": 12, "top_p": 0.95, "min_p": 0.15},
]
LOGITS = np.random.default_rng(0).standard_normal(24, np.float32)


def transformers_shares(logits, temperature, top_k=0, top_p=1.0, min_p=0.0):
    scores = logits_process.TemperatureLogitsWarper(temperature)(None, torch.from_numpy(np.atleast_2d(logits)).double())
    if top_k:
        scores = logits_process.TopKLogitsWarper(top_k)(None, scores)
    if top_p < 1:
        scores = logits_process.TopPLogitsWarper(top_p)(None, scores)
    return logits_process.MinPLogitsWarper(min_p)(None, scores).softmax(-1).numpy()


def draw(device, logits, seed=0, **options):
    state = tw.random_state(seed, device=device)
    return tw.to_numpy(tw.sample(tw.asarray(logits, device=device), state, **options))


def reference_draw(logits, seed=0, **options):
    return tw.reference.sample(tw.asarray(logits, device="cpu"), tw.random_state(seed, device="cpu"), **options)


def assert_follows(tokens, shares):
    """Pearson's chi-square test, at one chance in a thousand."""
    counts, kept = np.bincount(tokens, minlength=shares.size), shares > 0
    assert not counts[~kept].any()
    expected = shares[kept] * tokens.size
    statistic = ((counts[kept] - expected) ** 2 / expected).sum()
    assert torch.special.gammaincc(torch.tensor((kept.sum() - 1) / 2), torch.tensor(statistic / 2)) > 1e-3


@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_tokens_follow_transformers_distribution(filters):
    tokens = draw("cpu", np.broadcast_to(LOGITS, (40_000, 24)), temperature=1.3, **filters)
    assert_follows(tokens, transformers_shares(LOGITS, 1.3, **filters)[0])


@pytest.mark.parametrize("filters", [FILTERS[0], FILTERS[-1]], ids=str)
def test_a_seed_gives_the_same_tokens_on_every_device(device, filters):
    # The interpreter runs a few programs a second.
    logits = np.tile(LOGITS, (3 if device == "interpreter" else 2000, 1))
    ours = draw(device, logits, -5, temperature=1.3, **filters)
    np.testing.assert_array_equal(ours, reference_draw(logits, -5, temperature=1.3, **filters))


@pytest.mark.parametrize("filters", [*FILTERS, {"top_p": 0.05}, {"top_k": 900, "top_p": 0.5}], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_blocks_that_the_cpu_skips_hold_no_winner(filters, dtype):
    """From flat rows to rows with one likely token. In bfloat16, many tie at each threshold."""
    logits = np.geomspace(0.01, 20, 100)[:, None] * np.random.default_rng(0).standard_normal((100, 5003))
    logits = tw.asarray(logits, dtype, device="cpu")
    ours = draw("cpu", logits, temperature=0.9, **filters)
    np.testing.assert_array_equal(ours, reference_draw(logits.astype(np.float64), temperature=0.9, **filters))


def test_steps_and_neighbouring_seeds_are_independent():
    logits, states = np.zeros(4, np.float32), [tw.random_state(seed, device="cpu") for seed in (7, 8)]
    first, second = np.array([[tw.sample(logits, state, temperature=1) for _ in range(800)] for state in states])
    for a, b in ((first[::2], first[1::2]), (first, second), (first[1:], second[:-1]), (first[:-1], second[1:])):
        assert_follows(4 * a + b, np.full(16, 1 / 16))


def test_a_long_tail_gets_its_share():
    logits = np.zeros((500, 8193), np.float32)
    logits[:, 0] = math.log(8192)
    tokens = draw("cpu", logits, temperature=1)
    assert_follows((tokens + 1023) // 1024, np.array([8, *[1] * 8]) / 16)


@pytest.mark.parametrize("filters", [*FILTERS, {"top_k": 1}, {"top_p": 0.0}, {"min_p": 1.0}], ids=str)
@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
def test_the_reference_keeps_the_tokens_that_transformers_keeps(filters, convert):
    logits = 2 * np.random.default_rng(1).standard_normal((30, 500), np.float32)
    gaps = filtered_gaps(convert(logits), 0.7, **({"top_k": 0, "top_p": 1.0, "min_p": 0.0} | filters))
    np.testing.assert_array_equal(np.isfinite(np.asarray(gaps)), transformers_shares(logits, 0.7, **filters) > 0)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("filters", [{"top_k": 2}, {"top_p": 0.06}], ids=str)
def test_a_threshold_is_exact_to_the_last_bit(device, dtype, filters):
    """Two tokens lead 22 others by one ULP, so a threshold that is a bit too low lets most draws stray."""
    logits = np.full((2, 24), [[1.0], [-1.5]], np.float32)
    logits[:, [5, 17]] += torch.finfo(getattr(torch, dtype)).eps
    state = tw.random_state(3, device=device)
    tokens = tw.sample(tw.asarray(logits, dtype, device=device), state, temperature=1, **filters)
    assert set(tw.to_numpy(tokens)) <= {5, 17}


@pytest.mark.parametrize("filters", [{"top_k": 1}, {"top_p": 0.0}, {"min_p": 1.0}], ids=str)
def test_equal_logits_are_kept_together(filters):
    tokens = draw("cpu", np.tile(np.float32([1, 2, 0, 2]), (400, 1)), temperature=1, **filters)
    assert_follows(tokens, np.array([0, 0.5, 0, 0.5]))


@pytest.mark.parametrize("options", [{}, {"temperature": 1e30}, {"temperature": 1, "top_k": 3, "top_p": 0.9}], ids=str)
def test_nan_and_infinities(device, options):
    nan, inf = math.nan, math.inf
    rows = [[nan, nan, -inf, nan], [-inf, -1e38, nan, -inf], [1e38, nan, 0, inf], [nan, nan, nan, nan]]
    *tokens, any_token = draw(device, tw.asarray(rows, "bfloat16", device="cpu"), **options)
    assert tokens == [2, 1, 3]
    assert 0 <= any_token < 4


def test_greedy_takes_the_first_of_the_largest_and_leaves_the_state(device):
    state = tw.random_state(2**40 + 9, device=device)
    tokens = tw.sample(tw.asarray([[1.0, 3, 3, 0], [-0.0, 0, -1, 0]], device=device), state, top_k=1)
    assert tw.to_numpy(tokens).tolist() == [1, 0]
    assert tw.to_numpy(state).tolist() == [9, 256, 0, 0]


def test_replays_advance_the_state_and_a_copy_reseeds_it(device):
    logits, state = tw.zeros(200, device=device), tw.random_state(1, device=device)
    replay = tw.record(lambda x, s: tw.sample(x, s, temperature=1), logits, state)
    tw.copy(tw.random_state(2, device=device), state)
    tokens = [int(tw.to_numpy(replay())) for _ in range(4)]
    twin = tw.random_state(2, device="cpu")
    assert tokens == [tw.sample(np.zeros(200, np.float32), twin, temperature=1) for _ in range(4)]
    assert len(set(tokens)) > 1
    assert tw.to_numpy(state).tolist() == [2, 0, 4, 0]


def test_the_counter_carries_even_with_no_rows(device):
    state = tw.asarray([1, 2, -1, 5], "int32", device=device)
    assert tw.sample(tw.zeros((0, 24), device=device), state, temperature=1).shape == (0,)
    assert tw.to_numpy(state).tolist() == [1, 2, 0, 6]


def test_seeds():
    def words(seed):
        return tw.random_state(seed, device="cpu").tolist()

    assert words(-1) == words(2**64 - 1) == [-1, -1, 0, 0]
    assert words(np.int64(3)) == [3, 0, 0, 0]
    assert words(None) != words(None)
    for seed in (2**64, -(2**63) - 1):
        with pytest.raises(ValueError, match="seed must fit in 64 bits"):
            words(seed)
    with pytest.raises(TypeError, match="seed must be an integer or None, got float"):
        words(1.0)


def test_a_row_past_2_to_the_31_elements(place):
    # The pages between are never touched, so on a CPU they take no memory.
    logits = torch.empty(2**31 + 24, dtype=torch.bfloat16, device=place).as_strided((3, 24), (2**30, 1))
    logits.copy_(torch.eye(24)[[4, 9, 21]])
    state = torch.zeros(4, dtype=torch.int32, device=place)
    assert tw.sample(logits).tolist() == tw.sample(logits, state, temperature=1, top_k=1).tolist() == [4, 9, 21]


@pytest.mark.gpu
def test_the_largest_vocabulary():
    logits = torch.zeros(2**31 - 1, dtype=torch.bfloat16, device="cuda")
    state = torch.zeros(4, dtype=torch.int32, device="cuda")
    for column, logit in ((2**31 - 2, 100), (5, 200)):
        logits[column] = logit
        assert tw.sample(logits) == tw.sample(logits, state, temperature=1) == column


@pytest.mark.parametrize("op", [tw.sample, tw.reference.sample], ids=["kernels", "reference"])
def test_compiles_with_changing_options_on_logits_that_need_a_gradient(op, place):
    torch.compiler.reset()
    logits = torch.tensor(LOGITS, device=place, requires_grad=True)
    compiled = torch.compile(op, fullgraph=True, backend="aot_eager")
    state, twin = (torch.zeros(4, dtype=torch.int32, device=place) for _ in range(2))
    for temperature in (0.5, 2.0, 0.0):
        options = {"temperature": temperature, "min_p": 0.1}
        assert compiled(logits, state, **options) == tw.reference.sample(logits, twin, **options)
    assert state.tolist() == twin.tolist() == [0, 0, 2, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("vocab", [128256, 262144])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_a_real_vocabulary(vocab, dtype, filters):
    logits = (3 * torch.randn(4, vocab, generator=torch.Generator().manual_seed(0))).to(dtype)
    assert tw.sample(logits.cuda()).tolist() == logits.argmax(-1).tolist()
    expected = reference_draw(logits, temperature=0.9, **filters)
    for device in ("cuda", "webgpu", "cpu"):
        np.testing.assert_array_equal(draw(device, logits, temperature=0.9, **filters), expected)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"temperature": -1}, ValueError, "temperature must be finite and at least 0, got -1"),
        ({"temperature": math.nan}, ValueError, "temperature must be finite and at least 0, got nan"),
        ({"temperature": 1}, ValueError, "a temperature above 0 needs a state; make one with tw.random_state"),
        ({"top_k": -1}, ValueError, "top_k must be at least 0, got -1"),
        ({"top_k": 2.0}, TypeError, "top_k must be an integer, got float"),
        ({"top_p": 1.5}, ValueError, "top_p must be finite and at least 0 and at most 1, got 1.5"),
        ({"min_p": None}, TypeError, "min_p must be a number, got NoneType"),
        ({"logits": ((3,), "int32")}, TypeError, "logits must be float32, float16 or bfloat16, got int32"),
        ({"logits": ((), "float32")}, ValueError, "logits must have shape (..., vocab), got ()"),
        ({"logits": ((2, 0), "float32")}, ValueError, "vocab must be from 1 to 2^31 - 1, got 0"),
        ({"state": ((4,), "float32")}, TypeError, "state must be the int32 array of tw.random_state, got float32"),
        ({"state": ((2,), "int32")}, ValueError, "state must have shape (4,), got (2,)"),
    ],
)
def test_bad_arguments(device, options, error, message):
    described = {"logits": ((3,), "float32")} | options
    arguments = {name: tw.zeros(*x, device=device) if isinstance(x, tuple) else x for name, x in described.items()}
    with pytest.raises(error) as raised:
        tw.sample(**arguments)
    assert str(raised.value) == f"sample: {message}"


def test_a_state_elsewhere_or_expanded_is_refused(place):
    logits = torch.zeros(3, device=place)
    with pytest.raises(ValueError, match="different devices"):
        tw.sample(logits, tw.random_state(0, device="cpu"), temperature=1)
    with pytest.raises(ValueError, match="cannot be an expanded view"):
        tw.sample(logits, torch.zeros(1, dtype=torch.int32, device=place).expand(4), temperature=1)


def test_a_row_with_its_own_state_draws_what_it_would_alone():
    logits = np.random.default_rng(0).standard_normal((3, 200), np.float32)
    alone = [tw.random_state(seed, device="cpu") for seed in (1, 2, 2)]
    states = np.stack(alone)
    for _ in range(3):
        expected = [int(tw.sample(row, state, temperature=2)) for row, state in zip(logits, alone, strict=True)]
        assert tw.sample(logits, states, temperature=2).tolist() == expected
    with pytest.raises(ValueError, match=r"state must have shape \(3, 4\), got \(2, 4\)"):
        tw.sample(logits, states[:2], temperature=2)


def assert_rows_draw_as_alone(device, logits, settings, copies=1):
    """Each row of `logits` goes with one of `settings`, and is drawn from `copies` times."""
    logits = np.repeat(np.asarray(logits, np.float32), copies, axis=0)
    words = np.random.default_rng(2).integers(-(2**31), 2**31, (len(logits), 4), np.int32)
    states, by_row = tw.asarray(words.copy(), device=device), np.repeat(np.float32(settings), copies, axis=0)
    tokens = tw.to_numpy(sample_rows(tw.asarray(logits, device=device), states, tw.asarray(by_row, device=device)))
    for index, (temperature, top_k, top_p, min_p) in enumerate(settings):
        rows = slice(index * copies, (index + 1) * copies)
        own, state = (tw.asarray(x[rows].copy(), device=device) for x in (logits, words))
        alone = tw.sample(own, state, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
        np.testing.assert_array_equal(tokens[rows], tw.to_numpy(alone))
        np.testing.assert_array_equal(tw.to_numpy(states)[rows], tw.to_numpy(state))


def test_rows_with_their_own_settings_draw_as_alone(device):
    settings = [(0, 0, 1, 0), (1.3, 0, 1, 0), (1.3, 0, 0.7, 0), (1.3, 12, 0.95, 0.15)]
    assert_rows_draw_as_alone(device, np.tile(LOGITS, (4, 1)), settings, copies=1 if device == "interpreter" else 50)


@pytest.mark.parametrize("on", ["cpu", "webgpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_rows_draw_as_alone_to_the_last_bit_of_a_filter(on):
    """Tokens lie one ULP apart around min_p's threshold, so a setting that is rounded otherwise keeps other tokens."""
    settings = [(temperature, 0, 1, min_p) for temperature in (0.3, 0.7, 0.9, 1.1) for min_p in (0.6, 0.7, 0.9)]
    edges = np.float32([[temperature * math.log(min_p)] for temperature, _, _, min_p in settings])
    logits = (edges.view(np.int32) + np.arange(-12, 12, dtype=np.int32)).view(np.float32)
    logits[:, 0] = 0
    assert_rows_draw_as_alone(on, logits, settings, copies=60)


def test_a_recording_of_sample_rows_follows_its_settings(device):
    logits, state = tw.asarray(LOGITS[None], device=device), tw.zeros((1, 4), "int32", device=device)
    settings, twin = tw.zeros((1, 4), device=device), np.zeros(4, np.int32)
    replay = tw.record(sample_rows, logits, state, settings)
    for temperature, top_k, top_p in ((9, 0, 1), (0, 0, 1), (9, 5, 1), (9, 0, 0.5)):
        tw.copy(tw.asarray([[temperature, top_k, top_p, 0]], "float32", device=device), settings)
        assert tw.to_numpy(replay()) == tw.sample(LOGITS, twin, temperature=temperature, top_k=top_k, top_p=top_p)


@pytest.mark.gpu
@pytest.mark.parametrize("on", ["cuda", "webgpu"])
@pytest.mark.parametrize("vocab", [49155, 128256, 262144])
@pytest.mark.parametrize("copies", [1, 20])
def test_rows_of_a_real_vocabulary_draw_as_alone(on, vocab, copies):
    filters = [(top_k, top_p, 0) for top_k in (0, 40, 4096, 20000) for top_p in (1, 0.1)]
    settings = [(0, 0, 1, 0), (0.7, 0, 1, 0.05), *((1.1, *each) for each in filters)]
    logits = 2 * np.random.default_rng(0).standard_normal((len(settings), vocab), np.float32)
    assert_rows_draw_as_alone(on, logits, settings, copies)
