import numpy as np
import pytest
from checkpoints import TOKENS, VOCABULARY, edit_json, edit_tensors, save_model, save_tokenizer, their_logits
from engines import prompts_of, queue_ahead, shrink

import tilewright as tw
from tilewright.bench import batch as bench
from tilewright.bench.results import OURS, Limits
from tilewright.runtime.cpu.device import CPUDevice


def assert_as_alone(model, prompts, batch_size=32, **options):
    replies = model.generate_batch(prompts, batch_size=batch_size, **options)
    assert replies == [model.generate(prompt, **options) for prompt in prompts]
    return replies


@pytest.fixture(scope="module")
def model(tiny_llama):
    return tw.load(tiny_llama, device="cpu")


@pytest.fixture
def small_pages(monkeypatch):
    shrink(monkeypatch)


@pytest.fixture(params=["in step", "queued ahead"])
def queueing(request, monkeypatch):
    if request.param == "queued ahead":
        queue_ahead(monkeypatch)


@pytest.mark.parametrize("family", ["llama", "gemma2", "mixtral"])
def test_each_prompt_gets_its_own_greedy_reply(family, tmp_path, small_pages, queueing):
    edit_json(save_model(tmp_path, family) / "generation_config.json", eos_token_id=list(range(0, VOCABULARY, 12)))
    model = tw.load(tmp_path, device="cpu", context=30)
    replies = assert_as_alone(model, prompts_of(3, 4, 5, 9, 1, 27, 30, 2, 21, 5), batch_size=3, max_tokens=12)
    assert {reply.finish_reason for reply in replies} == {"stop", "length"}


def test_a_seed_gives_each_prompt_what_it_gets_alone(tiny_llama, small_pages, queueing):
    model = tw.load(tiny_llama, device="cpu")
    options = {"temperature": 1.5, "top_k": 50, "seed": 7, "max_tokens": 14, "stop": list("abcdefghijklmnopqrst")}
    replies = assert_as_alone(model, ["one", [{"role": "user", "content": "two"}], *prompts_of(2, 3, 4)], 3, **options)
    assert len({len(reply.tokens) for reply in replies}) > 1


def test_with_no_seed_equal_prompts_get_different_replies(model):
    first, second = model.generate_batch(["same"] * 2, temperature=3.0, max_tokens=12, ignore_eos=True)
    assert first.tokens != second.tokens


def test_a_batch_on_the_kernels(tmp_path, small_pages, kernel_device):
    folder = save_model(tmp_path, "mistral", num_hidden_layers=1)
    prompts, options = prompts_of(5, 3, 2), {"max_tokens": 3, "temperature": 1.0, "seed": 3}
    expected = [tw.load(folder, device="cpu").generate(prompt, **options) for prompt in prompts]
    assert tw.load(folder, device=kernel_device).generate_batch(prompts, batch_size=2, **options) == expected


def test_nothing_to_do(model):
    assert model.generate_batch([]) == []
    assert assert_as_alone(model, ["a"], max_tokens=0)[0].tokens == []


@pytest.mark.parametrize(
    ("prompts", "options", "error", "cause"),
    [
        (["fine", [999]], {}, IndexError, "prompt 1: token 999"),
        (["fine", "fine", []], {}, ValueError, "prompt 2: the prompt is empty"),
        (["fine", [5] * 513], {}, ValueError, "prompt 1: the prompt has 513 tokens, and the context holds 512"),
        (["fine", None], {}, TypeError, "prompt 1: expected a list"),
        (["fine", [{"role": "user"}]], {}, ValueError, "prompt 1: message 0"),
        ("text", {}, TypeError, "a list of prompts"),
        (["fine"], {"batch_size": 0}, ValueError, "batch_size"),
        (["fine"], {"top_p": 2}, ValueError, "top_p"),
    ],
)
def test_bad_input_is_named_before_any_work(model, monkeypatch, prompts, options, error, cause):
    monkeypatch.setattr(model.engine, "add", lambda *_: pytest.fail("work began"))
    with pytest.raises(error, match=cause):
        model.generate_batch(prompts, **options)


def test_nan_raises_and_spoils_no_later_batch(model, folder):
    first = model.generate(TOKENS[:3], max_tokens=1).tokens[0]
    edit_tensors(folder, lambda tensors: tensors["model.embed_tokens.weight"][first].fill_(np.nan))
    damaged = tw.load(folder, device="cpu")
    with pytest.raises(FloatingPointError, match="NaN"):
        damaged.generate_batch([TOKENS[3:6], TOKENS[:3]], max_tokens=2)
    assert damaged.generate_batch([TOKENS[3:6]], max_tokens=2) == [model.generate(TOKENS[3:6], max_tokens=2)]


def test_the_benchmark_times_a_batch_and_one_sequence():
    job = bench.JOBS[0]
    sizes = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 32, "vocab_size": 50}
    small = bench.Job("small", job.model._replace(config={**job.model.config, **sizes}), 3, 4, 4)
    result = bench.measure(small, CPUDevice(), None, Limits(1e9, None))
    assert result.timings[OURS].seconds > 0 and result.timings["one sequence"].seconds > 0


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "granitemoe"])
@pytest.mark.parametrize("gpu", ["cuda", "webgpu"])
def test_many_prompts_on_a_gpu(family, gpu, tmp_path):
    model = tw.load(save_tokenizer(save_model(tmp_path, family, max_position_embeddings=4096)), device=gpu)
    prompts = prompts_of(2500, 1000, *range(1, 200, 5))
    replies = model.generate_batch(prompts, max_tokens=150, stop="z")
    assert model.generate_batch(prompts, max_tokens=150, stop="z") == replies
    for prompt, reply in list(zip(prompts, replies, strict=True))[::4]:
        scores = their_logits(tmp_path, prompt + reply.tokens)[len(prompt) - 1 : -1]
        assert (scores.max(-1) - scores[range(len(scores)), reply.tokens] < 1e-3).all()


@pytest.mark.gpu
@pytest.mark.parametrize("gpu", ["cuda", "webgpu"])
def test_a_bfloat16_batch_at_a_real_width(gpu, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 8}
    model, prompts = tw.load(save_model(tmp_path, **sizes), device=gpu, dtype="bfloat16"), prompts_of(*range(20, 50))
    replies = model.generate_batch(prompts, max_tokens=70, ignore_eos=True)
    for prompt, reply in list(zip(prompts, replies, strict=True))[::7]:
        scores = their_logits(tmp_path, prompt + reply.tokens)[len(prompt) - 1 : -1]
        assert (scores.max(-1) - scores[range(70), reply.tokens]).max() < 0.3


def assert_quantised_batch(family, folder, device):
    """Three rows take the tiles, where one takes the GEMV. The CPU decodes the same weights at load."""
    save_model(folder, family, hidden_size=64, intermediate_size=32, num_hidden_layers=1)
    on_kernels, on_cpu = (tw.load(folder, device=each, quantize="q8_0") for each in (device, "cpu"))
    assert isinstance(on_kernels._decoder.head, tw.Quantized)
    prompts = prompts_of(3, 2, 2)
    assert on_kernels.generate_batch(prompts, max_tokens=2) == [on_cpu.generate(each, max_tokens=2) for each in prompts]


def test_a_quantised_batch(tmp_path, triton_device):
    assert_quantised_batch("llama", tmp_path, triton_device)


@pytest.mark.gpu
def test_a_quantised_batch_with_experts(tmp_path, kernel_device):
    assert_quantised_batch("mixtral", tmp_path, kernel_device)
