"""A recurrent state cannot be rewound, so a hybrid model resumes from snapshots, with the replies of a fresh run."""

import pytest
from engines import assert_greedy, assert_random_traffic, checked_reply, prompts_of, queue_ahead, shrink
from families import MODELS

import tilewright as tw
from tilewright.llm.cache import paged, recurrent
from tilewright.llm.engine import runner
from tilewright.llm.engine.request import Request
from tilewright.llm.models.layers import Decoder


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return MODELS["qwen3_5_text"].save(tmp_path_factory.mktemp("qwen"))


@pytest.fixture
def computed(monkeypatch):
    """The positions of each step."""
    steps, hidden = [], Decoder.hidden
    monkeypatch.setattr(
        Decoder, "hidden", lambda *args: steps.append(args[2].positions.ravel().tolist()) or hidden(*args)
    )
    return steps


@pytest.mark.parametrize(("seed", "name"), list(enumerate(["lfm2", "qwen3_5_text", "nemotron_h"])))
def test_random_traffic_through_a_pool_too_small_for_it(seed, name, tmp_path, monkeypatch):
    shrink(monkeypatch, page=4 if seed == 1 else 2)
    if seed:
        queue_ahead(monkeypatch)
        # Enough slots for snapshots to outlive their sequences.
        monkeypatch.setattr(recurrent, "_SNAPSHOTS_OF_A_TURN", 30)
    assert_random_traffic(MODELS[name].save(tmp_path), "cpu", seed, 40)


@pytest.mark.gpu
def test_random_traffic_on_the_kernels(qwen, kernel_device, monkeypatch):
    shrink(monkeypatch)
    monkeypatch.setattr(recurrent, "_SNAPSHOTS_OF_A_TURN", 12)
    assert_random_traffic(qwen, kernel_device, 5, 100)


@pytest.mark.parametrize("is_rewritten", [False, True])
def test_a_second_turn_does_not_prefill_the_first_again(is_rewritten, qwen, computed, monkeypatch):
    """A template may drop the first reply's reasoning, and with it the last tokens of its prompt."""
    queue_ahead(monkeypatch)
    model, (prompt, question) = tw.load(qwen, device="cpu"), prompts_of(150, 20)
    reply = checked_reply(model, qwen, prompt, 200).tokens
    history = prompt[:-3] + reply[-9:] if is_rewritten else prompt + reply
    computed.clear()
    cached = checked_reply(model, qwen, history + question, 5).cached_tokens
    assert cached == (128 if is_rewritten else 320) == min(step[0] for step in computed)


def test_steps_queued_past_a_stop_leave_no_snapshot(qwen, monkeypatch):
    shrink(monkeypatch)
    queue_ahead(monkeypatch)
    prompt = prompts_of(9)[0]
    reply = checked_reply(tw.load(qwen, device="cpu"), qwen, prompt, 8).tokens
    for end in reply[3:7]:
        model = tw.load(qwen, device="cpu")
        request = Request(prompt, 50, stop_tokens={end})
        model.run(request)
        assert checked_reply(model, qwen, prompt + request.tokens + [7, 8, 9, 10], 4).cached_tokens >= 8


def test_prompts_that_share_a_start_resume_where_they_part(qwen):
    model, (system, *questions) = tw.load(qwen, device="cpu"), prompts_of(140, 100, 101, 102)
    assert [checked_reply(model, qwen, system + each, 2).cached_tokens for each in questions] == [0, 0, 128]


def test_a_repeated_prompt_gives_the_same_bits(qwen):
    model = tw.load(qwen, device="cpu")
    for prompt in prompts_of(128, 135):
        first, again = (model.generate(prompt, max_tokens=3, logprobs=1, ignore_eos=True) for _ in range(2))
        assert first.logprobs == again.logprobs and again.cached_tokens >= 64


def test_a_long_reply_does_not_evict_another_chats_snapshot(qwen, monkeypatch):
    shrink(monkeypatch)
    model, (first, second) = tw.load(qwen, device="cpu"), prompts_of(9, 3)
    checked_reply(model, qwen, first, 1)
    checked_reply(model, qwen, second, 90)
    assert checked_reply(model, qwen, [*first, 5], 1).cached_tokens == 8


def test_warming_up_runs_no_token_through_a_state(qwen, monkeypatch):
    queue_ahead(monkeypatch)
    monkeypatch.setattr(runner, "CHUNK_TOKENS", 64)
    monkeypatch.setattr(runner, "MAX_RUNNING", 3)
    model = tw.load(qwen, device="cpu", context=64)
    model.engine.reserve(256)
    model.engine.warm_up()
    assert_greedy(qwen, [0] * 50, model.generate([0] * 50, max_tokens=4, ignore_eos=True).tokens)


def test_a_page_computed_again_leaves_no_gap_in_a_full_pool(qwen, monkeypatch):
    """Each turn finds a page past its snapshot, and computes it again."""
    monkeypatch.setattr(paged, "_LEAST_PREFIX_BYTES", 0)
    model, (history, *turns) = tw.load(qwen, device="cpu"), prompts_of(70, *[194] * 5)
    for index, turn in enumerate(turns):
        model.run(request := Request(history, 3))
        assert request.cached_tokens == max(192 * (index - 1), 0)
        history = history[:-2] + turn
