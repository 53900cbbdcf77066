"""Requests that share an engine: each gets what it gets alone, whatever happens to the others."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from checkpoints import save_model
from engines import (
    SETTINGS,
    OnlyMultiples,
    alone,
    assert_greedy,
    assert_random_traffic,
    checked_reply,
    finish,
    prompts_of,
    queue_ahead,
    shrink,
)

import tilewright as tw
from tilewright.llm.engine import runner
from tilewright.llm.engine.request import Request, Sampling
from tilewright.llm.models.layers import Decoder
from tilewright.runtime.cpu.device import CPUDevice


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("gemma"), "gemma3_text", sliding_window=4)


@pytest.mark.parametrize("seed", range(4))
def test_random_traffic_through_a_pool_too_small_for_it(seed, tiny_llama, gemma, monkeypatch):
    shrink(monkeypatch, page=2 if seed < 2 else 4)
    if seed:
        queue_ahead(monkeypatch)
    assert_random_traffic(gemma if seed % 2 else tiny_llama, "cpu", seed, 40)


@pytest.mark.gpu
def test_random_traffic_on_the_kernels(gemma, kernel_device, monkeypatch):
    shrink(monkeypatch)
    assert_random_traffic(gemma, kernel_device, 5, 200)


def test_a_long_prompt_is_chunked_beside_replies_that_never_miss_a_step(tiny_llama, monkeypatch):
    shrink(monkeypatch)
    model = tw.load(tiny_llama, device="cpu")
    running, late = Request([5, 6], 20), Request(prompts_of(40)[0], 2)
    model.engine.add(running)
    model.engine.step()
    model.engine.add(late)
    steps = 0
    while not late.tokens:
        model.engine.step()
        steps += 1
    assert steps == 5 and len(running.tokens) == 6
    assert_greedy(tiny_llama, late.prompt, late.tokens)


def test_an_aborted_request_frees_its_pages_at_the_next_step(tiny_llama, monkeypatch):
    queue_ahead(monkeypatch)
    engine, request = tw.load(tiny_llama, device="cpu").engine, Request([5, 6], 100)
    engine.add(request)
    engine.run_until(lambda: len(request.tokens) > 3)
    assert engine.statistics.held_bytes
    engine.abort(request)
    assert engine.step() == [request] and request.finish_reason == "abort" and not engine.statistics.held_bytes


def test_a_sequence_that_fits_only_alone_runs_after_the_others(tiny_llama, monkeypatch):
    shrink(monkeypatch)
    model, prompts = tw.load(tiny_llama, device="cpu"), prompts_of(3, 40, 4)
    model.engine.reserve(16)
    for prompt, reply in zip(prompts, model.generate_batch(prompts, max_tokens=6, ignore_eos=True), strict=True):
        assert len(reply.tokens) == 6
        assert_greedy(tiny_llama, prompt, reply.tokens)
    assert model.engine.statistics.cache_bytes == 16 * 512


def test_a_failing_constraint_or_score_ends_only_its_own_request(tiny_llama):
    model, broken = tw.load(tiny_llama, device="cpu"), OnlyMultiples()
    broken.allowed = lambda: 1 / 0
    requests = Request([5, 6], 4), Request([7], 4, constraint=broken), Request([8, 9], 4, score=lambda *_: 1 / 0)
    for request in requests:
        model.engine.add(request)
    finish(model)
    assert [type(each.error) for each in requests] == [type(None), ZeroDivisionError, ZeroDivisionError]
    assert requests[0].tokens == alone(model, requests[0]).tokens


def test_calls_from_several_threads_are_batched(tiny_llama, monkeypatch):
    model, rows, hidden = tw.load(tiny_llama, device="cpu"), [], Decoder.hidden
    monkeypatch.setattr(Decoder, "hidden", lambda *args: rows.append(len(args[2].kv_len)) or hidden(*args))

    def generate(prompt):
        return model.generate(prompt, max_tokens=30, ignore_eos=True)

    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(generate, prompts := prompts_of(3, 5, 8, 2)))
    assert max(rows) > 1 and replies == list(map(generate, prompts))


def test_ctrl_c_in_one_call_loses_nothing_of_another(tiny_llama, monkeypatch):
    model, other = tw.load(tiny_llama, device="cpu"), Request([5, 6], 10, Sampling(1.0, seed=4))
    model.engine.add(other)
    model.engine.run_until(lambda: len(other.tokens) > 3)

    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Decoder, "hidden", interrupted)
        model.generate([7])
    finish(model)
    assert other.tokens == alone(model, other).tokens


def test_warming_up_leaves_no_trace(tiny_llama, monkeypatch):
    queue_ahead(monkeypatch)
    monkeypatch.setattr(runner, "CHUNK_TOKENS", 64)
    monkeypatch.setattr(runner, "MAX_RUNNING", 3)
    model = tw.load(tiny_llama, device="cpu", context=64)
    model.engine.reserve()
    model.engine.warm_up()
    reply = model.generate([0] * 50, max_tokens=4, ignore_eos=True)
    assert reply.cached_tokens == 0
    assert_greedy(tiny_llama, [0] * 50, reply.tokens)


def test_a_steady_reply_uploads_only_as_it_takes_a_page(tiny_llama, monkeypatch):
    options = {"max_tokens": 100, "temperature": 1.0, "seed": 3, "repetition_penalty": 1.1, "ignore_eos": True}
    expected = tw.load(tiny_llama, device="cpu").generate([5, 6], **options)
    queue_ahead(monkeypatch)
    writes, write = [], CPUDevice.write
    monkeypatch.setattr(CPUDevice, "write", lambda *args: writes.append(1) or write(*args))
    assert tw.load(tiny_llama, device="cpu").generate([5, 6], **options) == expected and len(writes) < 25


def test_where_a_recordings_first_output_is_not_that_of_its_replays(tiny_llama, monkeypatch):
    """As on CUDA."""

    def run_and_record(step, *inputs, real=runner.run_and_record):
        first, replay = real(step, *inputs)
        return first.copy(), replay

    queue_ahead(monkeypatch)
    monkeypatch.setattr(runner, "run_and_record", run_and_record)
    checked_reply(tw.load(tiny_llama, device="cpu"), tiny_llama, [5, 6], 12)


@pytest.mark.parametrize("on", ["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "webgpu"))])
def test_long_replies_that_join_and_leave_a_steady_batch(on, gemma, monkeypatch):
    model, solo = tw.load(gemma, device=on), tw.load(gemma, device="cpu")
    requests = [Request(*each) for each in zip(prompts_of(3, 9, 60, 5, 2), (99, 30, 80, 9, 70), SETTINGS, strict=True)]
    expected = [alone(solo, request).tokens for request in requests]
    queue_ahead(monkeypatch)
    for request in requests:
        model.engine.add(request)
        for _ in range(8):
            model.engine.step()
    finish(model)
    assert [request.tokens for request in requests] == expected
