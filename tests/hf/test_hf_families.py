"""Each family, patched, against its stock twin."""

import collections

import peft
import pytest
import torch
import transformers
from hf_models import (
    FAMILIES,
    VOCABULARY,
    WRAPPERS,
    assert_close,
    assert_same_bits,
    config_of,
    randomised,
    step,
    tiny,
    tokens,
    twins,
)

import tilewright as tw
from tilewright.llm.models import FAMILIES as LOADED
from tilewright.runtime.triton.launch import intercepted

pytestmark = pytest.mark.filterwarnings("error:tilewright hands")
each_family = pytest.mark.parametrize("family", FAMILIES)
each_model = pytest.mark.parametrize("family", [*FAMILIES, *WRAPPERS])


@each_family
def test_logits_loss_and_gradients_on_the_kernels(family, place):
    patched, stock = twins(family, place)
    ids = tokens(place, batch=1, length=6)
    assert_close(step(patched, input_ids=ids), step(stock, input_ids=ids))
    with torch.no_grad():
        assert_close(patched(ids).logits, stock(ids).logits)


_KERNELS = {
    "tw.rms_norm": "norm",
    "tw.gated": "activation",
    "tw.rope": "rope",
    "tw.attention": "attention",
    "tw.causal_conv": "convolution",
    "tw.gated_delta_rule": "scan",
    "scan": "scan",
    "tw.moe": "moe",
    "tw.moe_route": "moe",
    "tw.linear_cross_entropy": "cross_entropy",
}


@each_model
def test_every_swap_that_is_reported_launches_its_kernel(family, place):
    model = tiny(family, place, output_router_logits=False)
    report, running, launched = tw.hf.patch(model), [], collections.defaultdict(set)
    names = {module: name for name, module in model.named_modules()}

    def leave(*_):
        running.pop()

    def note(kernel, *_):
        for name in running:
            launched[name].add(kernel.fn.__module__.split(".")[2])

    # The patch does not see these hooks, so it fuses what it would without them.
    hooks = torch.nn.modules.module
    with (
        hooks.register_module_forward_pre_hook(lambda module, _: running.append(names[module])),
        hooks.register_module_forward_hook(leave),
        intercepted(note),
        torch.no_grad(),
    ):
        model(tokens(place), labels=tokens(place), use_cache=False)
    towers = ("vision", "visual", "projector")
    swapped = {name: ops for name, ops in report.swapped.items() if not any(word in name for word in towers)}
    for name, ops in swapped.items():
        # A norm may run inside its layer's method, and the frequencies serve the layers.
        where = (
            name.rpartition(".")[0]
            if "norm" in name or "frequencies" in ops
            else name
            if name in names.values()
            else ""
        )
        expected = {_KERNELS[word] for word in ops.split() if word in _KERNELS}
        assert expected and expected <= launched[where], name
    assert launched[""] == {_KERNELS[word] for ops in swapped.values() for word in ops.split() if word in _KERNELS}
    assert {"attention", "loss"} <= set(swapped)
    assert ("experts" in swapped) == any("Experts" in type(module).__name__ for module in names)


@each_family
def test_each_norm_is_one_launch(family, place):
    model, launched = twins(family, place, output_router_logits=False)[0], []
    with intercepted(lambda kernel, *_: launched.append(kernel.fn.__module__.split(".")[2])), torch.no_grad():
        model(tokens(place), use_cache=False)
    assert launched.count("norm") == sum("RMSNorm" in type(module).__name__ for module in model.modules())


def test_every_family_that_loads_is_here():
    """Kimi K2's own code is remote. transformers loads it as DeepSeek V3."""
    assert set(LOADED) - {*FAMILIES, *WRAPPERS} == {"kimi_k2", "qwen3_vl_text"}


@each_model
def test_padding_with_lora_and_checkpointing(family, where):
    results = []
    for model in twins(family, where):
        linears = [name for name, x in model.named_modules() if type(x) is torch.nn.Linear and ".layers." in name]
        # PEFT refuses a Mamba mixer's out_proj, and before 0.22, one of an MoE model's gate_proj and up_proj alone.
        targets = {*linears[::2], *(name for name in linears if name.endswith(("gate_proj", "up_proj")))}
        targets = [name for name in targets if "out_proj" not in name and "vision" not in name]
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=targets, init_lora_weights=False))
        model.gradient_checkpointing_enable({"use_reentrant": False})
        mask = torch.tensor([[0, 0, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 0, 0]], device=where)
        labels = tokens(where).masked_fill(mask * mask.roll(1, 1) == 0, -100)
        results.append(step(model, input_ids=tokens(where), attention_mask=mask, labels=labels, use_cache=False))
    assert_close(*results)


@each_model
@pytest.mark.parametrize("marks", ["positions", "positions, with a cache", "offsets"])
def test_packed_sequences_are_as_if_alone(marks, family, where):
    """Stock recurrent layers carry their state over a boundary, so the stock model gets one sequence at a time."""
    patched, stock = twins(family, where, output_router_logits=False)
    ids, lengths = tokens(where, length=8), [2, 6, 5, 1, 2]
    positions = torch.cat([torch.arange(length) for length in lengths]).view(2, 8).to(where)
    inputs = {"position_ids": positions, "use_cache": "cache" in marks, "num_items_in_batch": 1}
    if marks == "offsets":
        inputs["cu_seq_lens_q"] = torch.tensor([0, *lengths], device=where).cumsum(0).int()
    actual = step(patched, input_ids=ids, labels=ids.masked_fill(positions == 0, -100), **inputs)
    loss = sum(stock(x[None], labels=x[None], num_items_in_batch=1).loss for x in ids.flatten().split(lengths))
    loss.backward()
    expected = {"loss": loss.detach()} | {name: x.grad for name, x in stock.named_parameters()}
    assert_close(*({name: x if x is None else x / 11 for name, x in each.items()} for each in (actual, expected)))


@each_model
def test_generate_from_left_padding(family, where):
    mask = torch.tensor([[0, 0, 1, 1, 1, 1, 1], [1] * 7], device=where)
    settings = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    models = twins(family, where, output_router_logits=False)
    assert_close(*(model.eval().generate(tokens(where), attention_mask=mask, **settings).logits for model in models))


@each_family
def test_unpatch_gives_the_same_bits_as_before(family, on_reference):
    model = tiny(family)
    config, attributes = model.config, [set(vars(module)) for module in model.modules()]
    keys, report = list(model.state_dict()), tw.hf.patch(model)
    assert not report.skipped
    assert list(model.state_dict()) == keys
    assert model(tokens(), labels=tokens(), output_router_logits=False).logits is None
    tw.hf.unpatch(model)
    assert model.config is config
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert_same_bits(step(model, input_ids=tokens()), step(tiny(family), input_ids=tokens()))


@pytest.mark.parametrize("family", ["gemma2", "gemma3_text"])
def test_a_gemma_whose_norm_weights_are_all_zero(family, where):
    model = tiny(family, where).eval()
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.detach().zero_()
    expected = model(tokens(where)).logits
    assert expected.std() > 0.1
    tw.hf.patch(model)
    assert_close(model(tokens(where)).logits, expected)


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_frequencies_that_follow_the_length(kind, on_reference):
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 2.0}
    if kind == "longrope":
        rope |= {"original_max_position_embeddings": 4, "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
    gradients = []
    for model in twins(rope_parameters=rope, max_position_embeddings=8):
        long, short = tokens(length=12), tokens(length=3)
        (model(long, labels=long).loss + model(short, labels=short).loss).backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    assert_close(*gradients)


def multimodal_gemma():
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=config_of("gemma3_text"),
        vision_config=vision | {"image_size": 8, "patch_size": 4, "vision_use_head": False},
        mm_tokens_per_image=4,
        image_token_index=VOCABULARY - 1,
        final_logit_softcapping=2.0,
    )
    return randomised(transformers.Gemma3ForConditionalGeneration(config)).train()


def test_gemma_3_with_and_without_images(on_reference):
    patched, stock = multimodal_gemma(), multimodal_gemma()
    report = tw.hf.patch(patched)
    assert "Siglip" in report.skipped["model.vision_tower"]
    assert patched.config.text_config is patched.model.language_model.config
    ids = tokens()
    text = {"input_ids": ids, "token_type_ids": torch.zeros_like(ids)}
    assert_close(step(patched, **text), step(stock, **text))
    ids[:, 1:5] = VOCABULARY - 1
    images = {
        "input_ids": ids,
        "token_type_ids": (ids == VOCABULARY - 1).long(),
        "pixel_values": torch.randn(2, 3, 8, 8),
    }
    with pytest.warns(UserWarning, match="causal mask"):
        assert_close(step(patched, **images), step(stock, **images))


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl"])
def test_qwen_with_an_image(family, on_reference):
    ids = tokens(batch=1, length=9).index_fill(1, torch.arange(2, 6), VOCABULARY - 1)
    inputs = {"input_ids": ids, "mm_token_type_ids": (ids == VOCABULARY - 1).int(), "use_cache": False}
    inputs |= {"pixel_values": torch.randn(16, 12), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    models = twins(family)
    for model in models:
        model.config.image_token_id = VOCABULARY - 1
    assert_close(*(step(model, **inputs) for model in models))


_EVERY_EXPERT = {
    "qwen3_moe": {"num_experts_per_tok": 3},
    "gpt_oss": {"num_experts_per_tok": 3},
    "gemma4_text": {"top_k_experts": 3},
    "nemotron_h": {"num_experts_per_tok": 8},
    "glm4_moe_lite": {"num_experts_per_tok": 8},
}


@pytest.mark.parametrize("family", ["llama", "phi3", "lfm2", "qwen3_5_text", *_EVERY_EXPERT])
@pytest.mark.parametrize("precision", ["bfloat16", "autocast"])
def test_half_precision_is_as_near_to_float32_as_stock_is(family, precision, where):
    """Every token takes every expert, so that no rounding changes a route.

    In a hybrid or a Gemma 4, one batch's error varies threefold, stock or not. So this adds up seven.
    """
    changes, batches = _EVERY_EXPERT.get(family, {}), tokens(where, batch=14, length=24).chunk(7)
    reference, totals = tiny(family, where, **changes), []
    exact = [step(reference, input_ids=ids) for ids in batches]
    for model in twins(family, where, attn_implementation="eager", **changes):
        errors = []
        for ids, expected in zip(batches, exact, strict=True):
            with torch.autocast(where, torch.bfloat16, enabled=precision == "autocast"):
                results = step(model.bfloat16() if precision == "bfloat16" else model, input_ids=ids)
            errors.append(sum((results[at] - x).norm() / x.norm() for at, x in expected.items() if x is not None))
        totals.append(sum(errors))
    assert totals[0] < 1.5 * totals[1]
