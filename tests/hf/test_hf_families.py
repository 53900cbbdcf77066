"""Each family, patched, against its stock twin."""

import pytest
import torch
import transformers
from hf_models import (
    FAMILIES,
    VOCABULARY,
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
from tilewright.runtime.triton.launch import intercepted

pytestmark = pytest.mark.filterwarnings("error:tilewright hands")
each_family = pytest.mark.parametrize("family", FAMILIES)


@each_family
def test_logits_loss_and_gradients_on_the_kernels(family, place):
    patched, stock = twins(family, place)
    ids = tokens(place, batch=1, length=6)
    assert_close(step(patched, input_ids=ids), step(stock, input_ids=ids))
    with torch.no_grad():
        assert_close(patched(ids).logits, stock(ids).logits)


@each_family
def test_every_part_launches_its_kernel(family, place):
    patched, _ = twins(family, place)
    launched = []
    with intercepted(lambda kernel, *_: launched.append(kernel.fn.__module__.split(".")[2])), torch.no_grad():
        patched(tokens(place), labels=tokens(place), output_router_logits=False)
    gates = {"qwen2_moe": {"moe", "activation"}, "qwen3_moe": {"moe", "activation"}}
    expected = gates.get(family, {"moe" if "num_experts_per_tok" in FAMILIES[family] else "activation"})
    assert set(launched) == {"norm", "rope", "attention", "cross_entropy"} | expected
    assert launched.count("norm") == sum("RMSNorm" in type(module).__name__ for module in patched.modules())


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


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("precision", ["bfloat16", "autocast"])
def test_half_precision_is_as_near_to_float32_as_stock_is(family, precision, where):
    """Every token takes every expert, so that no rounding changes a route."""
    changes = {"num_experts_per_tok": 3} if "moe" in family else {}
    inputs = {"input_ids": tokens(where, length=24)}
    exact, errors = step(tiny(family, where, **changes), **inputs), []
    for model in twins(family, where, attn_implementation="eager", **changes):
        with torch.autocast(where, torch.bfloat16, enabled=precision == "autocast"):
            results = step(model.bfloat16() if precision == "bfloat16" else model, **inputs)
        errors.append(sum((results[name] - exact[name]).norm() / exact[name].norm() for name in exact))
    assert errors[0] < 1.5 * errors[1]
