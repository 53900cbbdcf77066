"""What `patch` leaves alone, and `register` on models that it does not know."""

import copy
import functools
import inspect
import json
import pickle
import sys
from types import FunctionType, ModuleType

import accelerate.hooks
import pytest
import torch
import transformers
from hf_models import assert_close, assert_same_bits, chosen, config_of, randomised, step, tiny, tokens, twins
from transformers.integrations.moe import ExpertsInterface
from transformers.models.llama import modeling_llama

import tilewright as tw

pytestmark = [pytest.mark.filterwarnings("error:tilewright hands"), pytest.mark.usefixtures("on_reference")]


def is_fused(model):
    return model(tokens(), labels=tokens()).logits is None


def test_no_class_and_no_other_model_changes():
    model = tiny()
    other = randomised(type(model)(model.config))
    assert other.config is model.config
    expected, types = step(other, input_ids=tokens()), [type(module) for module in model.modules()]
    names, methods = dict(vars(modeling_llama)), [each.forward for each in types]
    signature = list(inspect.signature(model.forward).parameters)
    tw.hf.patch(model)
    assert (model.config._attn_implementation, other.config._attn_implementation) == ("tilewright", "sdpa")
    assert [type(module) for module in model.modules()] == types
    assert (vars(modeling_llama), [each.forward for each in types]) == (names, methods)
    assert list(inspect.signature(model.forward).parameters) == signature
    assert_same_bits(step(other, input_ids=tokens()), expected)


def test_patching_twice_and_unpatching_twice():
    model = tiny("mixtral")
    first, once = tw.hf.patch(model), step(model, input_ids=tokens())
    assert tw.hf.patch(model) == first
    assert_same_bits(step(model, input_ids=tokens()), once)
    for _ in range(2):
        tw.hf.unpatch(model)
        assert_same_bits(step(model, input_ids=tokens()), step(tiny("mixtral"), input_ids=tokens()))


def test_a_config_changed_while_patched_keeps_the_change():
    model, _ = twins()
    model.resize_token_embeddings(60, mean_resizing=False)
    tw.hf.unpatch(model)
    assert (model.config.vocab_size, model.config._attn_implementation) == (60, "sdpa")


def test_another_attention_may_be_chosen_afterwards():
    patched, stock = twins("mistral")
    patched.set_attn_implementation("eager")
    assert_close(step(patched, input_ids=tokens()), step(stock, input_ids=tokens()))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_a_copy_is_patched_and_has_its_own_weights(duplicate, monkeypatch):
    model, stock = twins()
    for interface in transformers.AttentionInterface, transformers.AttentionMaskInterface:
        monkeypatch.delitem(interface._global_mapping, "tilewright")
    twin = duplicate(model)
    for parameter in model.parameters():
        parameter.detach().zero_()
    assert is_fused(twin)
    assert_close(step(twin, input_ids=tokens()), step(stock, input_ids=tokens()))
    tw.hf.unpatch(twin)
    assert is_fused(model)
    assert_same_bits(step(twin, input_ids=tokens()), step(stock, input_ids=tokens()))


@pytest.mark.parametrize("fuses", [True, False])
def test_a_model_that_0_1_0_pickled_opens(fuses):
    """A stored sample would also pin transformers' own classes, so this writes what 0.1.0 did."""
    model, stock = twins()
    names = tuple(inspect.signature(model.forward).parameters)
    model.forward.__setstate__((model.forward.func, (*model.forward.args[:2], names, fuses), {}, vars(model.forward)))
    data = pickle.dumps(model, protocol=2)
    for new, old in (b"patching\n_Record", b"configs\n_Record"), (b"patching\n_replicate", b"swap\n_replicate"):
        assert new in data
        data = data.replace(new, old)
    assert b"layers\ngate_forward" in data and b"loss\nhead_forward" in data
    twin = pickle.loads(data)
    assert is_fused(twin) == fuses
    assert_close(step(twin, input_ids=tokens()), step(stock, input_ids=tokens()))


def test_a_data_parallel_replica_uses_its_own_weight():
    norm, x = twins()[0].model.norm, torch.randn(3, 32)
    replica = norm._replicate_for_data_parallel()
    replica.weight = 2 * norm.weight
    assert_close(replica(x), 2 * norm(x))


def test_save_pretrained_writes_a_stock_checkpoint(tmp_path):
    for name, model in zip(("patched", "stock"), twins("mixtral"), strict=True):
        model.save_pretrained(tmp_path / name)
    assert json.loads((tmp_path / "patched/config.json").read_text())["architectures"] == ["MixtralForCausalLM"]
    for path in (tmp_path / "stock").iterdir():
        assert (tmp_path / "patched" / path.name).read_bytes() == path.read_bytes()


def test_an_unknown_architecture_is_left_as_it_is():
    model = tiny("phi")
    attributes = [dict(vars(module)) for module in model.modules()]
    with pytest.warns(UserWarning, match="patch changed nothing: unknown architecture PhiForCausalLM"):
        report = tw.hf.patch(model)
    assert not report.swapped
    assert "skipped model: unknown architecture PhiForCausalLM" in str(report)
    assert [vars(module) for module in model.modules()] == attributes
    assert model.config._attn_implementation == "sdpa"
    with pytest.raises(TypeError, match="must be a torch module, got str"):
        tw.hf.patch("llama")


def test_the_report_says_what_was_skipped_and_why():
    class Doubled(modeling_llama.LlamaRMSNorm):
        def forward(self, x):
            return 2 * super().forward(x)

    patched, stock = tiny(hidden_act="mish"), tiny(hidden_act="mish")
    for model in patched, stock:
        model.model.norm = Doubled(32)
        model.model.layers[1].input_layernorm.forward = lambda x: x
    report = tw.hf.patch(patched)
    assert report.skipped["model.norm"] == "Doubled has a forward method of its own"
    assert report.skipped["model.layers.1.input_layernorm"] == "other code has replaced its forward method"
    assert "skipped model.layers.*.mlp (2): the kernels have no MishActivation" in str(report)
    assert "swapped loss: tw.linear_cross_entropy" in str(report)
    assert_close(step(patched, input_ids=tokens()), step(stock, input_ids=tokens()))


@pytest.mark.parametrize("name", ["lm_head", "model.layers.0.mlp.act_fn", "model.layers.1.mlp.experts.act_fn"])
def test_a_replaced_forward_method_is_not_fused_away(name, recwarn):
    patched, stock = twins("qwen3_moe")
    for module in patched.get_submodule(name), stock.get_submodule(name):
        module.forward = lambda x, before=module.forward: 2 * before(x)
    assert_close(step(patched, input_ids=tokens()), step(stock, input_ids=tokens()))


@pytest.mark.parametrize("name", ["LlamaRMSNorm.forward", "LlamaMLP.forward", "apply_rotary_pos_emb"])
def test_code_that_was_replaced_for_every_model_is_kept(name, monkeypatch):
    original = functools.reduce(getattr, name.split("."), modeling_llama)

    @functools.wraps(original)
    def doubled(*args):
        result = original(*args)
        return [2 * x for x in result] if isinstance(result, tuple) else 2 * result

    monkeypatch.setattr(f"{modeling_llama.__name__}.{name}", doubled)
    patched = tiny()
    reasons = set(tw.hf.patch(patched).skipped.values()) - {"its norm is not swapped, or has hooks"}
    assert reasons == {f"other code has replaced {name}"}
    assert_close(step(patched, input_ids=tokens()), step(tiny(), input_ids=tokens()))


def test_a_hook_on_gemmas_query_norm_sees_the_stock_layout():
    seen = []
    for model in twins("gemma3_text"):
        model.model.layers[0].self_attn.q_norm.register_forward_hook(lambda *call: seen.append(call[2]))
        model(tokens())
    assert_close(*seen)


@pytest.mark.parametrize("order", ["before", "after"])
def test_layers_that_are_copies_with_configs_of_their_own(order):
    model, inputs = tiny(), {"input_ids": tokens(), "attention_mask": torch.tensor([[0] + [1] * 6, [1] * 7])}
    expected = step(model, **inputs)
    if order == "before":
        tw.hf.patch(model)
    model.model.layers = torch.nn.ModuleList(map(copy.deepcopy, model.model.layers))
    if order == "after":
        tw.hf.patch(model)
    assert_close(step(model, **inputs), expected)
    tw.hf.unpatch(model)
    assert_same_bits(step(model, **inputs), expected)


def test_the_report_leaves_the_loss_to_trl(monkeypatch):
    """TRL's trainers wrap the forward method, from `trl.trainer.utils`, and call the decoder themselves."""
    model = tiny()
    monkeypatch.setitem(sys.modules, "trl", ModuleType("trl"))
    assert tw.hf.patch(model).skipped == {"loss in TRL's trainers": "they compute their own"}
    model.forward = FunctionType((lambda: None).__code__, {"__name__": "trl.trainer.utils"})
    report = tw.hf.patch(model)
    assert "loss" not in report.swapped
    assert report.skipped == {"loss": "TRL computes its own"}


@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {"output_attentions": True}), ("granitemoehybrid", {"position_embedding_type": None})],
)
def test_rope_is_not_reported_where_it_would_not_run(family, changes):
    report = tw.hf.patch(tiny(family, attn_implementation="eager", **changes))
    assert report.swapped
    assert not any("tw.rope" in ops for ops in report.swapped.values())


def test_a_model_with_another_head():
    patched, stock = (randomised(transformers.LlamaForSequenceClassification(config_of("llama"))) for _ in range(2))
    assert tw.hf.patch(patched).skipped == {"loss": "the model has no known language-model head"}
    inputs = {"input_ids": tokens(), "labels": torch.tensor([0, 1])}
    assert_close(step(patched, **inputs), step(stock, **inputs))


def test_a_model_whose_weights_accelerate_offloads():
    model, expected = tiny().eval(), tiny()(tokens()).logits
    accelerate.cpu_offload(model, torch.device("cpu"))
    assert list(tw.hf.patch(model).skipped) == ["model.layers.0", "model.layers.1", "loss"]
    assert_close(model(tokens()).logits, expected)
    tw.hf.unpatch(model)
    assert_same_bits(model(tokens()).logits, expected)


@pytest.mark.parametrize(("family", "changes"), [("phi", {}), ("mixtral", {"num_local_experts": 3})])
def test_register(family, changes):
    inputs = {"input_ids": tokens(), "attention_mask": torch.tensor([[0, 0, 1, 1, 1, 1, 1], [1] * 7])}
    assert_close(step(chosen(family, **changes), **inputs), step(tiny(family, **changes), **inputs))


@pytest.mark.parametrize("family", ["splinter", "pegasus_x"])
def test_register_goes_by_the_mask_in_a_model_without_sdpa(family):
    """Splinter's encoder does not clear `is_causal`, and Pegasus-X's decoder does not set it."""
    tw.hf.register()
    results = []
    for attention in "tilewright", "eager":
        sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "block_size": 4}
        model = transformers.AutoModel.from_config(config_of(family, **sizes), attn_implementation=attention)
        inputs = {"decoder_input_ids": tokens()} if family == "pegasus_x" else {}
        results.append(randomised(model).eval()(tokens(), **inputs).last_hidden_state)
    assert_close(*results)


def test_register_gives_an_additive_mask_to_a_model_that_adds_it():
    tw.hf.register()
    inputs, results = {"input_ids": tokens(), "attention_mask": torch.tensor([[1] * 5 + [0] * 2, [1] * 7])}, []
    for attention in "tilewright", "eager":
        model = transformers.AutoModel.from_config(config_of("rembert"), attn_implementation=attention)
        results.append(randomised(model).eval()(**inputs).last_hidden_state)
    assert_close(*results)


def test_causal_attention_with_no_mask_starts_at_the_first_key():
    tw.hf.register()
    module, (q, k, v) = tiny(num_key_value_heads=2).model.layers[0].self_attn, torch.randn(3, 1, 2, 5, 16)
    for operands in (q[:, :, :3], k, v), (q, k[:, :, :3], v[:, :, :3]):
        results = [transformers.AttentionInterface()[name](module, *operands, None) for name in ("tilewright", "sdpa")]
        assert_close(*results)


@pytest.mark.parametrize("length", [2, 7])
def test_register_takes_sinks_and_clamped_experts(length):
    """Few routes keep the stock gate, and many sort a copy of the weights for the fused one."""
    models = chosen("gpt_oss", num_local_experts=3), tiny("gpt_oss")
    assert_close(*(step(model, input_ids=tokens(length=length)) for model in models))


def test_options_that_the_kernels_lack_are_never_dropped(monkeypatch):
    tw.hf.register()
    attend, x = transformers.AttentionInterface()["tilewright"], torch.ones(1, 1, 3, 16)
    module = tiny().model.layers[0].self_attn
    for name in "indices", "block_indices":
        with pytest.raises(tw.UnsupportedError, match="selects its keys"):
            attend(module, x, x, x, None, **{name: torch.zeros(1, 3, 1)})
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", lambda *_, sinks, **__: (sinks, None))
    with pytest.warns(UserWarning, match="sinks that differ by token"):
        assert attend(module, x, x, x, None, sinks=x)[0] is x


@pytest.mark.parametrize("transposed", [False, True])
def test_a_dropped_route_and_transposed_experts(transposed):
    tw.hf.register()
    experts = tiny("mixtral").model.layers[0].mlp.experts
    x, weights = torch.randn(2, 32), torch.tensor([[0.4, 0.6], [0.3, 0.7]])
    expected = experts(x, torch.tensor([[0, 1], [2, 1]]), weights * torch.tensor([[1, 0], [1, 1]]))
    if transposed:
        experts.is_transposed = True
        for weight in experts.gate_up_proj, experts.down_proj:
            weight.data = weight.data.mT.contiguous()
    assert_close(ExpertsInterface()["tilewright"](experts, x, torch.tensor([[0, 3], [2, 1]]), weights), expected)
