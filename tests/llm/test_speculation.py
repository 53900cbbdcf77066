"""A draft changes how many tokens a step gives, and never which."""

import json
import random
import shutil
import weakref
from collections import Counter

import numpy as np
import pytest
import torch
from checkpoints import VOCABULARY, save_model, their_logits
from commands import command
from cycles import without_cycle_collector
from engines import assert_greedy, assert_random_traffic, call_each_step, finish, prompts_of, queue_ahead, shrink
from families import MODELS
from loras import save_lora
from safetensors.torch import load_file, save_file
from servers import serving

import tilewright as tw
from tilewright.llm.cache import recurrent
from tilewright.llm.engine import costs, drafters, speculation
from tilewright.llm.engine.request import Request, Sampling, Sequence
from tilewright.llm.engine.speculation import Speculator
from tilewright.llm.models.layers import Decoder


def perturbed(source, folder, noise):
    """The same model, a little off, so that its drafts are right only in part."""
    folder.mkdir(exist_ok=True)
    for path in source.glob("*.json"):
        (folder / path.name).write_bytes(path.read_bytes())
    generator, tensors = torch.Generator().manual_seed(0), load_file(source / "model.safetensors")
    noisy = {name: x * (1 + noise * torch.randn(x.shape, generator=generator)) for name, x in sorted(tensors.items())}
    save_file(noisy, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def near_llama(tiny_llama, tmp_path_factory):
    return perturbed(tiny_llama, tmp_path_factory.mktemp("near"), 0.1)


@pytest.fixture
def any_count(monkeypatch):
    """Drafts of every length, and plain steps between them, whether they pay or not."""
    rng = random.Random(0)
    monkeypatch.setattr(Speculator, "_best_count", lambda *_: rng.choice([0, 1, 3, 3, 7, 15]))
    monkeypatch.setattr(Speculator, "can_pay", lambda _: True)
    monkeypatch.setattr(speculation, "_PATIENCE", 0)
    monkeypatch.setattr(speculation, "_PAUSED_STEPS", 0)


def assert_some_were_right_and_some_wrong(replies):
    assert 0 < sum(each.accepted_tokens for each in replies) < sum(each.drafted_tokens for each in replies)


@pytest.mark.parametrize("name", MODELS)
def test_every_family_gives_its_greedy_reply(name, device, tmp_path, monkeypatch, any_count):
    if device != "cpu" and not (torch.cuda.is_available() and name in ("gpt_oss", "qwen3_5_text", "deepseek_v3")):
        pytest.skip("on a GPU, a family of each kind of state")
    if device == "cpu":
        shrink(monkeypatch, page=8)
    folder, prompts = MODELS[name].save(tmp_path / "model"), prompts_of(*(21, 1, 9) if device == "cpu" else (50, 1, 9))
    model = tw.load(folder, device=device, draft=perturbed(folder, tmp_path / "draft", 0.1))
    replies = model.generate_batch(prompts, max_tokens=24, ignore_eos=True)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_greedy(folder, prompt, reply.tokens, 1e-3)
    assert_some_were_right_and_some_wrong(replies)


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_a_batch_in_software(name, webgpu, tiny_llama, tmp_path, any_count):
    folder, prompts = tiny_llama if name == "llama" else MODELS[name].save(tmp_path / "model"), prompts_of(5, 2)
    model = tw.load(folder, device=webgpu, draft=perturbed(folder, tmp_path / "draft", 0.1))
    replies = model.generate_batch(prompts, max_tokens=14, ignore_eos=True)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_greedy(folder, prompt, reply.tokens, 1e-3)
    assert_some_were_right_and_some_wrong(replies)


def saved(name, folder):
    return save_model(folder, name, sliding_window=4) if name == "gemma3_text" else MODELS[name].save(folder)


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("name", ["gemma3_text", "qwen3_5_text", "nemotron_h"])
def test_random_traffic_through_a_pool_too_small_for_it(seed, name, tmp_path, monkeypatch, any_count):
    """With seeds, penalties, masks, stops and aborts, each gets what it gets alone and with no draft."""
    shrink(monkeypatch, page=4)
    if seed:
        queue_ahead(monkeypatch)
        monkeypatch.setattr(recurrent, "_SNAPSHOTS_OF_A_TURN", 30)
    folder = saved(name, tmp_path / "model")
    draft = perturbed(folder, tmp_path / "draft", 0.1)
    assert_some_were_right_and_some_wrong(assert_random_traffic(folder, "cpu", seed, 100, draft=draft))


def test_random_traffic_with_lookup(tiny_llama, monkeypatch, any_count):
    shrink(monkeypatch, page=4)
    queue_ahead(monkeypatch)
    # So that replies repeat themselves.
    monkeypatch.setattr("engines.SETTINGS", [Sampling(1.0, seed=seed, logit_bias={7: 99, 8: 99}) for seed in range(5)])
    assert_some_were_right_and_some_wrong(assert_random_traffic(tiny_llama, "cpu", 2, 150, draft="lookup"))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gemma3_text", "qwen3_5_text"])
def test_random_traffic_on_the_kernels(name, kernel_device, tmp_path, monkeypatch, any_count):
    shrink(monkeypatch, page=4)
    monkeypatch.setattr(recurrent, "_SNAPSHOTS_OF_A_TURN", 30)
    folder = saved(name, tmp_path / "model")
    draft = perturbed(folder, tmp_path / "draft", 0.1)
    assert_some_were_right_and_some_wrong(assert_random_traffic(folder, kernel_device, 1, 100, draft=draft))


def test_sampled_replies_have_the_targets_distribution(tiny_llama, tmp_path, any_count):
    """Pearson's test on whole replies, against transformers' probabilities. The draft's own must fail it."""
    draft, prompt, top_k, length, count = perturbed(tiny_llama, tmp_path, 0.15), [5, 6, 7], 3, 4, 3000

    def probabilities(folder, tokens=()):
        if len(tokens) == length:
            return {tokens: 1.0}
        logits = their_logits(folder, prompt + list(tokens))[-1].astype(np.float64)
        best = np.argsort(-logits)[:top_k]
        shares = np.exp(logits[best]) / np.exp(logits[best]).sum()
        rests = (probabilities(folder, (*tokens, int(token))) for token in best)
        return {reply: share * p for share, rest in zip(shares, rests, strict=True) for reply, p in rest.items()}

    def statistic(requests):
        seen = Counter(tuple(each.tokens) for each in requests)
        return sum((seen[reply] - len(requests) * p) ** 2 / (len(requests) * p) for reply, p in expected.items())

    def sampled(model, count):
        options = {"max_tokens": length, "temperature": 1.0, "top_k": top_k, "ignore_eos": True, "seed": 0}
        requests = [each.request for each in model.prepare_samples([prompt], count, **options)]
        for at in range(0, count, 30):
            for request in requests[at : at + 30]:
                model.engine.add(request)
            finish(model)
        return requests

    expected, requests = probabilities(tiny_llama), sampled(tw.load(tiny_llama, device="cpu", draft=draft), count)
    assert {tuple(each.tokens) for each in requests} <= set(expected)
    # With 80 degrees of freedom, one in a thousand passes 125.
    assert statistic(requests) < 125 < statistic(sampled(tw.load(draft, device="cpu"), count // 5))
    assert count / 10 < sum(each.accepted_tokens for each in requests) < 0.8 * sum(x.drafted_tokens for x in requests)


@pytest.mark.parametrize("name", ["gemma3_text", "qwen3_5_text"])
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_model_that_drafts_for_itself_is_always_right(name, temperature, tmp_path, monkeypatch, any_count):
    """So the draft's own cache, state and noise keep in step."""
    shrink(monkeypatch, page=8)
    model = tw.load(folder := saved(name, tmp_path), device="cpu", draft=folder)
    for reply in model.generate_batch(
        prompts_of(30, 3), max_tokens=60, ignore_eos=True, temperature=temperature, seed=1
    ):
        assert reply.accepted_tokens == reply.drafted_tokens > 20


def test_a_hybrid_reply_still_leaves_snapshots(tmp_path, any_count):
    model, (prompt,) = tw.load(folder := saved("qwen3_5_text", tmp_path), device="cpu", draft=folder), prompts_of(20)
    history = prompt + model.generate(prompt, max_tokens=120, ignore_eos=True).tokens + [5]
    reply = model.generate(history, max_tokens=4, ignore_eos=True)
    assert_greedy(folder, history, reply.tokens, 1e-3)
    assert reply.cached_tokens == 128


def test_a_schema_and_a_stop_string(tiny_llama, near_llama, any_count):
    schema = {"type": "array", "items": {"type": "string", "maxLength": 6}, "minItems": 3, "maxItems": 3}
    plain, model = (tw.load(tiny_llama, device="cpu", draft=draft) for draft in (None, near_llama))
    reply = model.generate("hello", schema=schema)
    assert reply == plain.generate("hello", schema=schema) and len(json.loads(reply.text)) == 3 and reply.drafted_tokens
    options = {"stop": plain.generate("hello", ignore_eos=True).text[12:15], "ignore_eos": True}
    assert model.generate("hello", **options) == plain.generate("hello", **options)


@pytest.mark.parametrize("penalty", [1.0, 1.2])
def test_adapters_in_one_batch(penalty, tiny_llama, near_llama, tmp_path, any_count):
    lora = save_lora(tiny_llama, tmp_path, leave_out=())

    def replies(draft):
        model = tw.load(tiny_llama, device="cpu", draft=draft)
        model.load_adapter(lora, "a")
        options = {"max_tokens": 30, "ignore_eos": True, "repetition_penalty": penalty}
        requests = [model.prepare([5, 6, 7], adapter=name, **options).request for name in ("a", False, "a")]
        for request in requests:
            model.engine.add(request)
        finish(model)
        assert not draft or all(each.drafted_tokens for each in requests)
        return [each.tokens for each in requests]

    first, base, _ = expected = replies(None)
    assert replies(near_llama) == expected and first != base


@pytest.mark.parametrize("vocab_size", [VOCABULARY // 2, 2 * VOCABULARY])
def test_a_draft_with_a_shorter_context_and_other_spare_rows(vocab_size, tiny_llama, tmp_path, any_count, steps):
    changes = {"vocab_size": vocab_size, "max_position_embeddings": 20}
    shutil.copy(tiny_llama / "tokenizer.json", save_model(tmp_path, **changes))
    model = tw.load(tiny_llama, device="cpu", draft=tmp_path, context=40)
    reply = model.generate([5, 6, 7], max_tokens=None, ignore_eos=True)
    assert_greedy(tiny_llama, [5, 6, 7], reply.tokens)
    assert len(reply.tokens) == 37 and reply.drafted_tokens and max(reply.tokens[:15]) > VOCABULARY // 2
    assert 10 < max(last for decoder, last in steps if decoder is not model._decoder) < 20


@pytest.mark.parametrize(
    ("tokens", "draft"),
    [
        ([1, 2, 3, 4], []),
        ([1, 2, 3, 4, 5, 1], [2, 3, 4]),
        # The longest repeat, and then the latest.
        ([7, 1, 2, 3, 4, 8, 1, 5, 6, 9, 7, 1], [2, 3, 4]),
        ([1, 2, 0, 1, 3, 4, 5, 6, 1], [3, 4, 5]),
        ([9, 1, 2, 1, 2], [1, 2, 1]),
        ([0xD800, 2_000_000, 3, 4, 0xD800], [2_000_000, 3, 4]),
    ],
)
def test_what_lookup_drafts(tokens, draft):
    assert drafters.Lookup().propose([Sequence(Request(tokens, 9), tokens)], 3) == [draft]


@pytest.fixture
def steps(monkeypatch):
    """Each forward pass's decoder, and its last position."""
    call_each_step(monkeypatch)
    # As for a model whose weights outweigh the host's work.
    monkeypatch.setitem(costs._RATES, "cpu", costs._RATES["cpu"]._replace(layer=0, wait=0))
    steps, hidden = [], Decoder.hidden
    monkeypatch.setattr(
        Decoder, "hidden", lambda *args: steps.append((args[0], args[2].positions.max())) or hidden(*args)
    )
    return steps


@pytest.mark.parametrize("is_queued", [False, True])
def test_lookup_drafts_a_repeat_and_leaves_noise_alone(is_queued, tiny_llama, steps, monkeypatch):
    if is_queued:
        queue_ahead(monkeypatch)
    model, options = tw.load(tiny_llama, device="cpu", draft="lookup"), {"max_tokens": 100, "ignore_eos": True}
    steps.clear()
    assert model.generate([5, 6], logit_bias={7: 100}, **options).tokens == [7] * 100 and len(steps) < 35
    assert model.generate([5, 6], temperature=10, seed=0, **options).drafted_tokens < 5


@pytest.mark.parametrize("options", [{}, {"logit_bias": {7: 100}}])
def test_a_step_left_running_keeps_no_deleted_model_alive(options, tiny_llama, near_llama, any_count, monkeypatch):
    queue_ahead(monkeypatch)
    model = tw.load(tiny_llama, device="cpu", draft=near_llama)
    model.engine.add(model.prepare([5, 6], max_tokens=50, ignore_eos=True, **options).request)
    model.engine.run_until(lambda engine=model.engine: engine._unsettled or not engine.has_work)
    assert model.engine._unsettled
    held = weakref.ref(model.engine)
    with without_cycle_collector():
        del model
        assert held() is None


def draft_steps(model, steps):
    return sum(decoder is not model._decoder for decoder, _ in steps)


@pytest.fixture(scope="module")
def large_and_small(tmp_path_factory):
    options = {"max_position_embeddings": 400}
    return [save_model(tmp_path_factory.mktemp("layers"), num_hidden_layers=count, **options) for count in (12, 1)]


@pytest.mark.parametrize("noise", [0, float("nan")])
def test_a_draft_model_that_is_never_right_is_tried_less_and_less(noise, large_and_small, tmp_path, steps):
    large, small = large_and_small
    model = tw.load(large, device="cpu", draft=perturbed(small, tmp_path, noise))
    reply = model.generate([5, 6], max_tokens=100, ignore_eos=True)
    assert_greedy(large, [5, 6], reply.tokens, 1e-3)
    assert len(reply.tokens) == 100 and 0 < draft_steps(model, steps) < 25


def test_a_short_reply_does_not_wait_for_a_draft_model_to_read_a_long_prompt(large_and_small, steps):
    model = tw.load(large_and_small[0], device="cpu", draft=large_and_small[1])
    for length, is_drafted in (3, False), (12, True):
        model.generate(prompts_of(300)[0], max_tokens=length, ignore_eos=True)
        assert bool(draft_steps(model, steps)) == is_drafted


def test_a_repeated_call_takes_the_same_steps_though_the_draft_has_its_prompt_cached(tiny_llama, steps, monkeypatch):
    shrink(monkeypatch, page=4)
    monkeypatch.setattr(Speculator, "_best_count", lambda *_, **__: 3)
    monkeypatch.setattr(speculation, "_PATIENCE", 0)
    model, counts = tw.load(tiny_llama, device="cpu", draft=tiny_llama), []
    for _ in range(2):
        steps.clear()
        counts += [model.generate(prompts_of(45)[0], max_tokens=12, ignore_eos=True).drafted_tokens]
        counts += [draft_steps(model, steps)]
    assert counts[0] == counts[2] > 0 and counts[1] > counts[3]


def test_no_more_is_drafted_than_has_room(tmp_path, steps, monkeypatch):
    monkeypatch.setattr(Speculator, "_best_count", lambda *_, **__: 7)
    model = tw.load(folder := saved("qwen3_5_text", tmp_path), device="cpu", draft=folder)
    model.engine.reserve(64)
    reply = model.generate([5, 6], max_tokens=50, ignore_eos=True)
    assert reply.accepted_tokens > 30 and draft_steps(model, steps) < 50


def test_experts_a_long_context_and_penalties_make_a_draft_dearer(tiny_llama, tmp_path, steps):
    def count(folder, context=0, is_in_turn=False):
        speculator = tw.load(folder, device="cpu", draft="lookup").engine._speculator
        speculator._costs.wait = speculator._costs.lone * 0.8 * is_in_turn
        return speculator._best_count([[0.6**n for n in range(1, 8)]], context, is_in_turn, False)

    experts = save_model(tmp_path, "mixtral", num_local_experts=32, intermediate_size=256)
    assert count(tiny_llama) > max(count(experts), count(tiny_llama, 10**6), count(tiny_llama, is_in_turn=True))


def test_lookup_expects_less_of_a_repeat_that_must_outlast_the_queue():
    lookup, tokens = drafters.Lookup(), [1, 2, 3, 4, 5, 1, 2]
    now, later = (lookup.odds(Sequence(Request(tokens, 9), tokens, pending)) for pending in (0, 2))
    assert later[:-2] == now[2:]


def test_a_batch_past_the_most_that_drafts(tiny_llama, any_count, monkeypatch):
    queue_ahead(monkeypatch)
    model, options = tw.load(tiny_llama, device="cpu", draft="lookup"), {"max_tokens": 30, "logit_bias": {7: 100}}
    replies = model.generate_batch(prompts_of(*range(1, 46)), batch_size=40, **options)
    assert [each.tokens for each in replies] == [[7] * 30] * 45
    assert not replies[0].drafted_tokens and replies[-1].drafted_tokens
    assert not model.engine._speculator.drafter._repeats


def test_a_server_warms_up_and_reserves_for_its_context(tiny_llama, device, any_count, monkeypatch):
    if device != "cpu" and not torch.cuda.is_available():
        pytest.skip("compiles every class of step")
    queue_ahead(monkeypatch)
    shrink(monkeypatch, page=4, chunk=16)
    for name, value in ("CHUNK_TOKENS", 16), ("MAX_RUNNING", 4), ("MOST_SHORT_ROWS", 2):
        monkeypatch.setattr(f"tilewright.llm.engine.runner.{name}", value)
    model = tw.load(tiny_llama, device=device, draft=tiny_llama, context=16)
    model.engine.rehearse(Sampling())
    model.engine.reserve()
    model.engine.warm_up()
    size = model.engine._speculator.drafter.held()[0]
    assert size * 8 == model.engine.statistics.cache_bytes - size
    assert model.generate([5, 6], max_tokens=12, ignore_eos=True).accepted_tokens


def test_a_server_streams_each_choice_as_with_no_draft_and_counts_the_guesses(tiny_llama, near_llama, any_count):
    options, plain = {"max_tokens": 30, "temperature": 1.0, "ignore_eos": True}, tw.load(tiny_llama, device="cpu")
    body = {"model": "m", "prompt": "hello", "n": 2, "seed": 0, "stream": True, **options}
    with serving(tw.load(tiny_llama, device="cpu", draft=near_llama)) as server:
        pieces = [event["choices"][0] for event in server.ask("/v1/completions", body).events]
        assert 0 < server.metric("accepted_tokens_total") < server.metric("drafted_tokens_total")
    for index in range(2):
        text = "".join(piece["text"] for piece in pieces if piece["index"] == index)
        assert text == plain.generate("hello", seed=index, **options).text


def test_the_command(tiny_llama, any_count):
    plain, drafted = (
        command("generate", "Hi", "-m", tiny_llama, "--device", "cpu", "--max-tokens", 20, *flags)
        for flags in ((), ("--draft", tiny_llama))
    )
    assert plain[:2] == drafted[:2] and plain[0] == 0 and "guesses right" in drafted[2]


def test_a_request_that_fits_only_with_no_draft(tiny_llama, any_count, monkeypatch):
    def exhausted(*_):
        raise MemoryError

    model = tw.load(tiny_llama, device="cpu", draft=tiny_llama)
    with monkeypatch.context() as patch:
        patch.setattr(drafters.ModelDrafter, "_extended", exhausted)
        assert_greedy(tiny_llama, [5, 6], (reply := model.generate([5, 6], max_tokens=20, ignore_eos=True)).tokens)
    assert len(reply.tokens) == 20 and model.generate([5, 6], max_tokens=20, ignore_eos=True).accepted_tokens


def test_a_draft_that_cannot_pay_warns_and_is_not_run(tiny_llama):
    with pytest.warns(UserWarning, match="will not draft"):
        model = tw.load(tiny_llama, device="cpu", draft=tiny_llama)
    assert not model.generate([5, 6], max_tokens=20, ignore_eos=True).drafted_tokens and not model.engine._speculator


def test_bad_drafts(tiny_llama, folder):
    with pytest.raises(TypeError, match="draft must be"):
        tw.load(tiny_llama, device="cpu", draft=True)
    with pytest.raises(FileNotFoundError, match="not 'lookup'"):
        tw.load(tiny_llama, device="cpu", draft="./look-up")
    layout = json.loads((folder / "tokenizer.json").read_text())
    vocabulary, kept = layout["model"]["vocab"], len(layout["added_tokens"])
    names = sorted(vocabulary, key=vocabulary.get)
    layout["model"]["vocab"] = {name: at for at, name in enumerate(names[:kept] + names[: kept - 1 : -1])}
    (folder / "tokenizer.json").write_text(json.dumps(layout))
    with pytest.raises(ValueError, match="another vocabulary"):
        tw.load(tiny_llama, device="cpu", draft=folder)


def test_a_failure_while_verifying_ends_only_that_call(tiny_llama, near_llama, any_count, monkeypatch):
    model = tw.load(tiny_llama, device="cpu", draft=near_llama)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Speculator, "_taken", lambda *_: 1 / 0)
        model.generate([5, 6], max_tokens=20, ignore_eos=True)
    assert_greedy(tiny_llama, [5, 6], model.generate([5, 6], max_tokens=20, ignore_eos=True).tokens)
    assert not model.engine.statistics.held_bytes
