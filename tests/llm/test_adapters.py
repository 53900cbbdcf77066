"""LoRA adapters at inference, against transformers with PEFT."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
from checkpoints import TOKENS, edit_json, save_model, save_multimodal_gemma, their_model
from engines import finish, prompts_of, queue_ahead, shrink
from families import MODELS
from gguf_files import TWINS, convert
from loras import peft_logits, save_lora
from published import METHODS, publish

import tilewright as tw
from tilewright.bench import adapters as bench
from tilewright.llm.engine import runner, scheduler
from tilewright.llm.models import adapters

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
WEIGHTS = "adapter_model.safetensors"
Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def saved_lora(tiny_llama, tmp_path_factory):
    return save_lora(tiny_llama, tmp_path_factory.mktemp("lora"))


@pytest.fixture
def lora(saved_lora, tmp_path):
    return shutil.copytree(saved_lora, tmp_path / "lora")


def edit_lora(folder, edit):
    tensors = {name: x.clone() for name, x in safetensors.torch.load_file(folder / WEIGHTS).items()}
    edit(tensors)
    safetensors.torch.save_file(tensors, folder / WEIGHTS)


def assert_applies(model, expected, atol=3e-4):
    np.testing.assert_allclose(model.logits(TOKENS), expected, atol=atol)
    assert np.abs(model.logits(TOKENS, adapter=False) - expected).max() > 20 * atol


def assert_greedy(base, lora, prompt, tokens):
    scores = peft_logits(base, lora, prompt + tokens)[len(prompt) - 1 : -1]
    assert (scores.max(-1) - scores[range(len(tokens)), tokens]).max() < 1e-3


@pytest.mark.parametrize("name", [*TWINS, *MODELS])
def test_every_family_from_a_folder_and_a_gguf(name, tmp_path):
    tiny, base = MODELS.get(name), tmp_path / "base"
    family, changes = TWINS.get(name, (name, {}))
    sources = [tiny.save(base) if tiny else save_model(base, family, **changes)]
    if not tiny or tiny.gguf:
        sources.append((tiny.convert if tiny else convert)(base, tmp_path / "m.gguf"))
    lora = save_lora(base, tmp_path / "lora", leave_out=())
    expected = peft_logits(base, lora, TOKENS)
    for source in sources:
        model = tw.load(source, device="cpu", adapter=lora)
        assert_applies(model, expected)
        # The last position of a prefill, and a decode.
        reply = model.generate(TOKENS[:-1], max_tokens=2, logit_bias={TOKENS[-1]: 1e4}, logprobs=0, ignore_eos=True)
        scores = torch.tensor(expected[-2:]).log_softmax(-1)[range(2), reply.tokens]
        np.testing.assert_allclose([each.logprob for each in reply.logprobs], scores, atol=1e-3)


def test_a_towers_adapters_are_left_out_with_the_tower(tmp_path):
    base = save_multimodal_gemma(tmp_path / "base")
    lora = save_lora(base, tmp_path / "lora", target_modules="all-linear")
    assert any("vision" in name for name in safetensors.torch.load_file(lora / WEIGHTS))
    assert_applies(tw.load(lora, device="cpu"), peft_logits(base, lora, TOKENS))


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "r": 20, "target_modules": "all-linear", "task_type": "CAUSAL_LM"},
        {"rank_pattern": {"k_proj": 2, r"1\.mlp\.up_proj": 7}, "alpha_pattern": {"^model.layers.0.mlp.down_proj": 1.5}},
        {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]},
        {"target_modules": r".*\.(k|o)_proj", "exclude_modules": ["0.self_attn.o_proj"]},
        {"target_modules": ["lm_head"]},
    ],
)
def test_pefts_options(settings, tiny_llama, tmp_path):
    lora = save_lora(tiny_llama, tmp_path, **settings)
    assert_applies(tw.load(tiny_llama, device="cpu", adapter=lora), peft_logits(tiny_llama, lora, TOKENS))


def test_over_packed_weights(device, tmp_path):
    base = save_model(tmp_path / "base", intermediate_size=96, num_hidden_layers=1)
    lora = save_lora(base, tmp_path / "lora", leave_out=())
    packed, plain = (
        convert(base, tmp_path / f"{decoded}.gguf", types=lambda _: "Q8_0", decoded=decoded)
        for decoded in (False, True)
    )
    expected = tw.load(plain, device="cpu", adapter=lora).logits(TOKENS)
    assert_applies(tw.load(packed, device=device, dtype="float32", adapter=lora), expected, 2e-3)

    packed, dense = publish(base, tmp_path / "gptq", METHODS["gptq with act-order"])
    model = tw.load(packed, device=device, dtype="float32", adapter=lora)
    assert model._decoder.layers[0][1].down.order is not None
    assert_applies(model, peft_logits(dense, lora, TOKENS), 1e-3)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_bfloat16_is_as_close_to_float32_as_in_peft(family, device, tmp_path):
    base = save_model(tmp_path / "base", family, torch.bfloat16)
    lora = save_lora(base, tmp_path / "lora", leave_out=())
    exact, ours = peft_logits(base, lora, TOKENS), tw.load(base, device=device, adapter=lora).logits(TOKENS)
    assert np.abs(ours - exact).mean() < 1.5 * np.abs(peft_logits(base, lora, TOKENS, torch.bfloat16) - exact).mean()


@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe", "gemma4"])
def test_adapters_and_the_base_share_a_batch_and_no_prefix(name, device, tmp_path, monkeypatch):
    if not torch.cuda.is_available() and device != "cpu" and (name, device) != ("llama", "webgpu"):
        pytest.skip("needs a GPU: in software, the op's cases cover these kernels")
    if device == "cpu":
        shrink(monkeypatch, page=4, chunk=30)
        queue_ahead(monkeypatch)
    base = MODELS[name].save(tmp_path / "base") if name in MODELS else save_model(tmp_path / "base")
    folders = {
        False: None,
        "all": save_lora(base, tmp_path / "all"),
        "wide": save_lora(base, tmp_path / "wide", seed=1, r=24, target_modules=r"(?!.*tower).*(q_proj|lm_head)"),
    }
    model, (stem, other) = tw.load(base, device=device), prompts_of(23 if device == "cpu" else 90, 3)

    def run(*jobs):
        requests = [model.prepare(x, max_tokens=6, ignore_eos=True, adapter=each).request for each, x in jobs]
        for request in requests:
            model.engine.add(request)
        finish(model)
        for (each, prompt), request in zip(jobs, requests, strict=True):
            assert len(request.tokens) == 6, request.error
            assert_greedy(base, folders[each], prompt, request.tokens)
        return [request.cached_tokens for request in requests]

    # Each is loaded after steps have been recorded without it.
    for each, folder in folders.items():
        if each:
            model.load_adapter(folder, each)
        assert run((each, stem)) == [0]
    assert model.adapters == ("all", "wide")
    *repeated, _ = run(("wide", stem), (False, stem), ("all", stem), ("wide", other))
    assert min(repeated) >= len(stem) // 2
    # The same shapes, with the adapters in other rows.
    run((False, stem), ("all", stem), ("wide", stem), ("all", other))


@pytest.mark.parametrize("on", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_warm_engine_replays_packed_steps_with_adapters(on, tiny_llama, lora, monkeypatch):
    if on == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    queue_ahead(monkeypatch)
    sizes = {"MAX_RUNNING": 4, "CHUNK_TOKENS": 32, "_BUSY_STEP": 16, "_SHORTEST_PADDED": 8, "_SPARE_BYTES": 0}
    for name, size in sizes.items():
        monkeypatch.setattr(runner, name, size)
    monkeypatch.setattr(scheduler, "CHUNK_TOKENS", 32)
    model, replayed = tw.load(tiny_llama, device=on, context=64, adapter=lora), set()
    model.engine._runner.has_tensor_cores = True
    model.engine.reserve(1024)
    model.engine.warm_up()
    for shape, each in model.engine._runner._recordings.packed.items():
        each.replay = lambda replay=each.replay, shape=shape: replayed.add(shape.is_adapted) or replay()
    for seed, chosen in enumerate([(None, False, None), (False, None, None), (False, False, False)]):
        jobs = list(zip(prompts_of(9, 6, 12, seed=seed), chosen, strict=True))
        generations = [model.prepare(x, max_tokens=3, ignore_eos=True, adapter=each) for x, each in jobs]
        model._run_batch(generations, 3)
        for (prompt, each), generation in zip(jobs, generations, strict=True):
            assert_greedy(tiny_llama, lora if each is None else None, prompt, generation.completion.tokens)
    assert replayed == {False, True}


def test_a_step_with_no_adapter_runs_none_of_their_kernels(tiny_llama, lora, monkeypatch):
    plain, model = tw.load(tiny_llama, device="cpu"), tw.load(tiny_llama, device="cpu")
    model.load_adapter(lora, "a")
    monkeypatch.setattr(adapters, "lora_linear", None)
    np.testing.assert_array_equal(model.logits(TOKENS), plain.logits(TOKENS))
    assert model.generate(TOKENS, max_tokens=4).tokens == plain.generate(TOKENS, max_tokens=4).tokens


def test_loading_one_in_the_midst_of_replies(tiny_llama, lora, tmp_path):
    model, other = tw.load(lora, device="cpu"), save_lora(tiny_llama, tmp_path / "other", seed=1, r=20)
    options = {"max_tokens": 40, "ignore_eos": True}
    reply = model.stream(TOKENS, **options)
    next(reply)
    with ThreadPoolExecutor(1) as thread:
        meanwhile = thread.submit(model.generate_batch, [TOKENS[:5]], adapter=False, **options)
        model.load_adapter(other, "other")
    assert_greedy(tiny_llama, None, TOKENS[:5], meanwhile.result()[0].tokens)
    assert_greedy(tiny_llama, lora, TOKENS, reply.finish().tokens)
    assert_greedy(tiny_llama, other, TOKENS, model.generate(TOKENS, adapter="other", **options).tokens)


def test_names(tiny_llama, lora):
    model = tw.load(tiny_llama, device="cpu", adapter=lora / WEIGHTS)
    assert model.adapters == (model.default_adapter,) == ("default",)
    with pytest.raises(ValueError, match="no adapter is named 'b'; load_adapter has loaded 'default'"):
        model.stream("Hi", adapter="b")
    for wrong in True, 0:
        with pytest.raises(TypeError, match="a name, or False"):
            model.logits(TOKENS, adapter=wrong)
    with pytest.raises(ValueError, match="'default' is loaded already"):
        model.load_adapter(lora, "default")
    with pytest.raises(tw.FileFormatError, match="must be a PEFT folder"):
        model.load_adapter(tiny_llama, "b")
    with pytest.raises(tw.FileFormatError, match="or the base of another"):
        tw.load(lora, device="cpu", adapter=lora)
    edit_json(lora / "adapter_config.json", base_model_name_or_path="/no/such/folder")
    with pytest.raises(FileNotFoundError, match="its base model is not found"):
        tw.load(lora, device="cpu")


def test_an_adapters_chat_template_is_used_or_mentioned(tiny_llama, lora):
    (lora / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    model = tw.load(lora, device="cpu")
    assert model.detokenize(model.chat_tokens([{"role": "user", "content": "Hi"}])) == "Q: Hi"
    with pytest.warns(UserWarning, match="chat template of its own"):
        tw.load(tiny_llama, device="cpu", adapter=lora)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "ADALORA"}, "kind of adapter 'ADALORA'"),
        ({"task_type": "SEQ_CLS"}, "task 'SEQ_CLS'"),
        ({"use_dora": True}, "use_dora.*DoRA"),
        ({"alora_invocation_tokens": [5]}, "aLoRA"),
        ({"lora_bias": True}, "lora_bias"),
        ({"bias": "all"}, "trained biases"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4.*changes the base"),
        ({"init_lora_weights": "olora"}, "olora"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"target_parameters": ["gate_up_proj"]}, "target_parameters"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"use_something_new": True}, "use_something_new"),
        ({"use_something_new": {}}, "use_something_new"),
        ({"r": 5}, r"has shape \(4, \d+\).*imply \(5, "),
        ({"r": "4"}, "r must be a positive integer"),
        ({"rank_pattern": {"(": 4}}, "not a regular expression"),
        ({"target_modules": 5}, "a pattern or a list"),
        ({"target_modules": ["q_proj"]}, "does not target"),
    ],
)
def test_other_settings_are_refused(changes, cause, tiny_llama, lora):
    edit_json(lora / "adapter_config.json", **changes)
    with pytest.raises(tw.FileFormatError, match=cause):
        tw.load(tiny_llama, device="cpu", adapter=lora, progress=lambda *_: pytest.fail("weights were read"))


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        (f"{Q}.lora_B.weight", None, "q_proj.lora_B.weight is missing"),
        (f"{Q}.lora_B.weight", torch.full((64, 4), torch.nan), "holds NaN"),
        (f"{Q}.lora_B.weight", torch.ones((64, 4), dtype=torch.int8), "stored as I8"),
        (f"{Q}.lora_magnitude_vector", torch.ones(64), "nothing in the model uses .*lora_magnitude_vector"),
        ("base_model.model.model.embed_tokens.lora_embedding_A", torch.ones(4, 300), "cannot adapt the embedding"),
        ("base_model.model.model.layers.0.mlp.experts.3.up_proj.lora_A.weight", torch.ones(4, 64), "routed experts"),
        ("base_model.model.model.layers.0.self_attn.kv_b_proj.lora_A.weight", torch.ones(4, 64), "latent attention"),
        ("base_model.model.lm_head.base_layer.weight", torch.ones(300, 64), "not the base model's"),
        ("base_model.model.model.embed_tokens.weight", torch.ones(302, 64), "not the base model's"),
    ],
)
def test_other_tensors_are_refused_and_the_model_goes_on(name, tensor, cause, tiny_llama, saved_lora, lora):
    edit_lora(lora, lambda tensors: tensors.pop(name) if tensor is None else tensors.update({name: tensor}))
    model = tw.load(tiny_llama, device="cpu", adapter=saved_lora)
    before = model.logits(TOKENS)
    with pytest.raises(tw.FileFormatError, match=cause):
        model.load_adapter(lora, "bad")
    assert model.adapters == ("default",)
    np.testing.assert_array_equal(model.logits(TOKENS), before)


@pytest.mark.parametrize(
    "changes", [{"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"intermediate_size": 32}, {"family": "phi3"}]
)
def test_another_base_is_refused(changes, lora, tmp_path):
    edit_json(lora / "adapter_config.json", target_modules="all-linear")
    with pytest.raises(tw.FileFormatError, match="another base"):
        tw.load(save_model(tmp_path / "base", **changes), device="cpu", adapter=lora)


def test_pefts_own_update_of_routed_experts_is_refused(tmp_path):
    settings = peft.LoraConfig(target_modules=["q_proj"], target_parameters=["mlp.experts.down_proj"])
    peft.get_peft_model(their_model(save_model(tmp_path / "base", "qwen3_moe")), settings).save_pretrained(tmp_path)
    with pytest.raises(tw.FileFormatError, match=r"target_parameters.*experts"):
        tw.load(tmp_path, device="cpu")


def test_a_pickle_is_not_opened(lora):
    (lora / WEIGHTS).rename(lora / "adapter_model.bin")
    with pytest.raises(tw.FileFormatError, match=r"adapter_model\.bin.*pickles"):
        tw.load(lora, device="cpu")


def test_the_benchmark_runs_its_adapters(tiny_llama, monkeypatch):
    model, ranks, run = tw.load(tiny_llama, device="cpu"), set(), adapters.lora_linear
    model.engine.add_adapter("a", lambda: bench.random_updates(model))
    monkeypatch.setattr(adapters, "lora_linear", lambda *x, **options: ranks.add(x[3].a.shape[1]) or run(*x, **options))
    assert bench.tokens_per_s(model, 2, ["a"], new_tokens=3) > 0
    assert ranks == {16, 32, 48}
