"""A patched model with the tools of a fine-tune."""

import peft
import pytest
import torch
import transformers
from hf_models import assert_close, randomised, step, tiny, tokens, twins

import tilewright as tw

pytestmark = pytest.mark.filterwarnings("error:tilewright hands")


def test_logits_are_none_only_in_training_with_labels(on_reference):
    patched, stock = twins()
    ids = tokens()
    expected = stock(ids, labels=ids)
    assert patched(ids, labels=ids).logits is None
    loss, logits, *_ = patched(ids, None, None, None, None, ids, return_dict=False)
    assert logits is None
    assert_close(loss, expected.loss)
    assert_close(patched(ids).logits, expected.logits)
    assert_close(patched.eval()(ids, labels=ids)[:2], expected[:2])
    assert tw.hf.patch(patched, fused_loss=False).skipped == {"loss": "fused_loss is False"}
    assert_close(patched.train()(ids, labels=ids)[:2], expected[:2])


@pytest.mark.parametrize(
    "options",
    [
        {"num_items_in_batch": torch.tensor(40)},
        {"shift_labels": tokens().flip(1), "num_items_in_batch": 3},
        {"ignore_index": int(tokens()[0, 3])},
        {"logits_to_keep": 3, "labels": tokens()[:, -3:]},
    ],
    ids="+".join,
)
def test_the_losss_options(options, on_reference):
    assert_close(*(step(model, input_ids=tokens(), **options) for model in twins("mixtral")))


@pytest.mark.parametrize("ignore_index", [-100, -2, 0])
def test_a_label_of_minus_one_is_an_error(ignore_index, place):
    patched, _ = twins("llama", place, num_hidden_layers=1)
    labels = tokens(place).index_fill(1, torch.tensor([3], device=place), -1)
    with pytest.raises(IndexError, match="label"):
        patched(tokens(place), labels=labels, ignore_index=ignore_index)
        tw.synchronize()


def test_a_label_of_minus_one_may_be_the_ignore_index(on_reference):
    inputs = {"input_ids": tokens(), "labels": tokens().index_fill(1, torch.tensor([3]), -1), "ignore_index": -1}
    assert_close(*(step(model, **inputs) for model in twins()))


def test_a_loss_function_of_the_users_is_kept(on_reference):
    patched, stock = twins()
    patched.loss_function = lambda logits, **_: logits.square().mean()
    with pytest.warns(UserWarning, match="loss function of its own"):
        assert_close(patched(tokens(), labels=tokens()).loss, stock(tokens()).logits.square().mean())


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant, where):
    patched, stock = twins("gemma3_text", where)
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    calls = []
    patched.model.layers[0].self_attn.q_proj.register_forward_pre_hook(lambda *_: calls.append(1))
    inputs = {"input_ids": tokens(where), "position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3]], device=where)}
    assert_close(step(patched, **inputs), step(stock, **inputs, use_cache=False))
    assert len(calls) == 2


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("on_head", [False, True])
def test_lora(order, on_head, where, recwarn):
    def adapted(model):
        targets = ["q_proj", "v_proj", "gate_proj", "down_proj"] + ["lm_head"] * on_head
        settings = peft.LoraConfig(r=2, target_modules=targets, modules_to_save=["k_norm"], task_type="CAUSAL_LM")
        return randomised(peft.get_peft_model(model, settings)).to(where)

    patched, stock = tiny("qwen3"), adapted(tiny("qwen3"))
    if order == "before":
        tw.hf.patch(patched)
    patched = adapted(patched)
    if order == "after":
        assert ("loss" in tw.hf.patch(patched).skipped) == on_head
    assert_close(step(patched, input_ids=tokens(where)), step(stock, input_ids=tokens(where)))
    assert any("lm_head is not a plain" in str(each.message) for each in recwarn) == (on_head and order == "before")
    assert (patched(input_ids=tokens(where), labels=tokens(where)).logits is None) != on_head


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gpt_oss"])
def test_lora_on_the_experts(family, where):
    results, settings = [], {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"], "target_modules": []}
    for model in twins(family, where):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, init_lora_weights=False, **settings))
        results.append(step(model, input_ids=tokens(where)))
    assert len(results[0]) == 9
    assert_close(*results)


def test_the_gates_result_is_not_kept_for_the_backward_pass(place):
    patched, _ = twins("llama", place, num_hidden_layers=1)
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape) or x, lambda x: x):
        patched.model.layers[0].mlp(torch.randn(5, 32, device=place, requires_grad=True))
    assert shapes.count((5, 24)) == 2


def trainer_of(model, folder, where, compute_loss_func=None, **changes):
    rows = [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(7) < at % 5, -100), "unused": 0}
        | {"attention_mask": (torch.arange(7) < 7 - at % 4).long()}
        for at, row in enumerate(tokens(batch=8))
    ]
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 1}
    settings |= {"optim": "sgd", "learning_rate": 0.1, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, use_cpu=where == "cpu", **settings | changes)
    return transformers.Trainer(
        model, arguments, train_dataset=rows, eval_dataset=rows, compute_loss_func=compute_loss_func
    )


@pytest.mark.parametrize(
    "loss",
    [{}, {"label_smoothing_factor": 0.1}, {"compute_loss_func": lambda out, *_, **__: out.logits.square().mean()}],
    ids=["fused", "smoothed", "the user's"],
)
def test_trainer_with_accumulation_and_labels_on_right_padding(loss, where, tmp_path):
    results = []
    for model in twins("llama", where):
        trainer = trainer_of(model, tmp_path, where, **loss)
        trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        results.append([losses, trainer.evaluate()["eval_loss"], model.state_dict()])
    assert len(results[0][0]) == 2
    assert_close(*results)


def test_unpatch_and_patch_under_accelerates_mixed_precision(on_reference, tmp_path):
    model, _ = twins()
    trainer_of(model, tmp_path, "cpu", bf16=True, max_steps=1).train()
    assert model(tokens(), labels=tokens()).logits is None
    tw.hf.unpatch(model)
    assert model(tokens(), labels=tokens()).logits is not None
    assert not tw.hf.patch(model).skipped
    assert model(tokens(), labels=tokens()).logits is None


def test_hooks_hidden_states_and_the_routers_loss(on_reference):
    results = []
    for model in twins("qwen3_moe"):
        seen, layer = [], model.model.layers[0]
        hooked = layer.self_attn.q_proj, layer.post_attention_layernorm, layer.mlp.act_fn, layer.mlp.up_proj, layer
        for module in hooked:
            module.register_forward_hook(lambda _, inputs, output, seen=seen: seen.append((inputs[0], output)))
        output = model(tokens(), labels=tokens(), output_hidden_states=True)
        results.append([seen, output.hidden_states, output.router_logits, output.aux_loss, output.loss])
    assert [len(each) for each in results[0][:3]] == [5, 3, 1]
    assert_close(*results)


def test_a_hook_on_the_head_gets_its_logits(on_reference):
    patched, stock = twins()
    for model in patched, stock:
        model.lm_head.register_forward_hook(lambda _module, _inputs, logits: 2 * logits)
    with pytest.warns(UserWarning, match="lm_head has hooks"):
        assert_close(step(patched, input_ids=tokens()), step(stock, input_ids=tokens()))


@pytest.mark.gpu
@pytest.mark.parametrize("use_cache", [False, True])
def test_a_step_with_no_mask_never_waits_for_the_device(use_cache):
    patched, stock = twins("llama", "cuda")
    inputs = {"input_ids": tokens("cuda"), "use_cache": use_cache}
    expected = step(stock, **inputs)
    step(patched, **inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = step(patched, **inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(actual, expected)
