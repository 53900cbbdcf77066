import copy
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tilewright as tw


def build(where, **options):
    torch.manual_seed(0)
    return tw.nn.MoE(24, 16, 4, 2, device=where, **options), torch.randn(2, 5, 24, device=where)


def train_step(layer, x, call=None, **options):
    """The output, the balance, and the gradients of x and of each parameter."""
    x = x.detach().requires_grad_()
    y, balance = (layer if call is None else call)(x, return_balance=True, **options)
    return [y, *balance, *torch.autograd.grad(y.square().sum() + balance.loss, [x, *layer.parameters()])]


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_a_top_1_router_learns_by_default(where, score):
    torch.manual_seed(0)
    layer, x = tw.nn.MoE(24, 16, 4, 1, score=score, device=where), torch.randn(10, 24, device=where)
    logits = x @ layer.router.T
    weight, expert = (logits.softmax(-1) if score == "softmax" else logits.sigmoid()).max(-1)
    gate, up = (layer.gate_up[expert] @ x[..., None]).chunk(2, 1)
    expected = weight[:, None] * (layer.down[expert] @ (torch.nn.functional.silu(gate) * up))[..., 0]
    found, wanted = (torch.autograd.grad(y.square().sum(), layer.router)[0] for y in (layer(x), expected))
    assert wanted.abs().max() > 1e-3
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("renormalize", [False, True])
def test_matches_transformers_block_and_balancing_loss(where, renormalize):
    from transformers.models.olmoe import modeling_olmoe as olmoe

    layer, x = build(where, renormalize=renormalize)
    sizes = {"hidden_size": 24, "intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}
    config = olmoe.OlmoeConfig(**sizes, norm_topk_prob=renormalize, experts_implementation="eager")
    block = olmoe.OlmoeSparseMoeBlock(config)
    block.gate.weight, block.experts.gate_up_proj, block.experts.down_proj = layer.router, layer.gate_up, layer.down

    def theirs(x, return_balance):
        logits, _, experts = block.gate(x)
        # transformers divides the counts by the number of tokens, not of routes.
        loss = olmoe.load_balancing_loss_func((logits,), 4, 2) / 2
        return block(x), tw.nn.moe.Balance(loss, experts.flatten().bincount(minlength=4).int())

    torch.testing.assert_close(train_step(layer, x), train_step(layer, x, theirs))


def test_the_shared_expert_is_added_for_every_token(where):
    layer, x = build(where, shared_inner=8, activation="gelu")
    routed, _ = build(where, activation="gelu")
    routed.load_state_dict(layer.state_dict(), strict=False)
    gate, up = (x @ layer.shared_gate_up.T).chunk(2, dim=-1)
    torch.testing.assert_close(layer(x), routed(x) + (torch.nn.functional.gelu(gate) * up) @ layer.shared_down.T)


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_the_balancing_loss_is_one_when_even_and_grows_with_collapse(where, score):
    layer = tw.nn.MoE(4, 8, 4, 1, score=score, device=where)
    with torch.no_grad():
        layer.router.copy_(60 * torch.eye(4) - 30)
    for chosen, loss, load in (([0, 1, 2, 3], 1.0, [1, 1, 1, 1]), ([2, 2, 2, 2], 4.0, [0, 0, 4, 0])):
        _, balance = layer(torch.eye(4, device=where)[chosen], return_balance=True)
        assert balance.loss.item() == pytest.approx(loss)
        assert balance.load.tolist() == load


@pytest.mark.parametrize("options", [{}, {"gated": False, "activation": "softplus"}], ids=["gated", "nonzero at 0"])
def test_padding_is_as_if_absent(where, options):
    layer, x = build(where, shared_inner=8, **options)
    mask = torch.arange(5, device=where) < torch.tensor([[5], [2]], device=where)
    x[~mask] = torch.nan
    y, loss, load, dx, *gradients = train_step(layer, x, mask=mask)
    torch.testing.assert_close([y[mask], loss, load, dx[mask], *gradients], train_step(layer, x[mask]))
    assert not y[~mask].any() and not dx[~mask].any()


def test_no_tokens_give_zeros(where):
    layer, x = build(where, shared_inner=8)
    y, *rest = train_step(layer, x[:0])
    assert y.shape == (0, 5, 24)
    assert not any(result.any() for result in rest)


def test_copies_made_after_a_step_give_the_same_bits(where):
    layer, x = build(where, shared_inner=8, score="sigmoid")
    expected = train_step(layer, x)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        torch.testing.assert_close(train_step(twin, x), expected, rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_the_gradient_of_the_balancing_loss(where, reentrant):
    layer, x = build(where)
    expected = train_step(layer, x)[4:]

    def block(x):
        y, balance = layer(x, return_balance=True)
        return y, balance.loss

    y, loss = checkpoint(block, x.requires_grad_(), use_reentrant=reentrant)
    (y.square().sum() + loss).backward()
    torch.testing.assert_close([weight.grad for weight in layer.parameters()], expected)


def test_compiles_whole(place):
    torch.compiler.reset()
    layer, x = build(place, shared_inner=8)
    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if place == "cuda" else "aot_eager")
    mask = x[..., 0] > -1
    torch.testing.assert_close(train_step(layer, x, compiled, mask=mask), train_step(layer, x, mask=mask))


def test_autocast(where):
    layer, x = build(where, shared_inner=8)
    y, loss, _, *gradients = train_step(layer, x, torch.autocast(where, torch.bfloat16)(layer))
    assert (y.dtype, loss.dtype) == (torch.bfloat16, torch.float32)
    narrow = copy.deepcopy(layer).bfloat16()
    for actual, expected in zip(gradients, train_step(narrow, x.bfloat16())[3:], strict=True):
        torch.testing.assert_close(actual, expected.float(), rtol=0, atol=0.02 * expected.abs().max().item())


def test_follows_torchs_default_device_and_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            layer = tw.nn.MoE(24, 16, 4, 2, shared_inner=8)
    finally:
        torch.set_default_dtype(torch.float32)
    assert {(weight.device.type, weight.dtype) for weight in layer.parameters()} == {("meta", torch.float64)}
    layer.to_empty(device="cpu").reset_parameters()
    for weight in layer.parameters():
        assert 0.9 < weight.abs().max() * weight.shape[-1] ** 0.5 <= 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"top_k": 5}, "top_k is 5, but there are only 4 experts"),
        ({"inner": 0}, "inner must be at least 1"),
        ({"shared_inner": -1}, "shared_inner must be at least 0"),
        ({"activation": "swiglu"}, "unknown activation"),
        ({"score": "relu"}, "unknown score"),
    ],
)
def test_a_bad_option_is_named(change, message):
    with pytest.raises(ValueError, match=f"MoE: {message}"):
        tw.nn.MoE(**{"hidden": 24, "inner": 16, "num_experts": 4, "top_k": 2} | change)


def test_a_bad_input_is_named():
    layer, x = build("cpu")
    with pytest.raises(ValueError, match=r"MoE: x must have shape \(2, 5, 24\)"):
        layer(x[..., :20])
    with pytest.raises(ValueError, match=r"MoE: mask must have shape \(2, 5\)"):
        layer(x, torch.ones(5, dtype=torch.bool))
    with pytest.raises(TypeError, match="MoE: mask must be bool"):
        layer(x, torch.ones(2, 5))


def test_a_current_recipe_against_its_formulas(where):
    torch.manual_seed(0)
    layer = tw.nn.MoE(
        16, 8, 8, 2, shared_inner=8, activation="relu2", gated=False, score="sigmoid",
        groups=4, top_groups=1, balance_bias=True, z_loss=True, device=where,
    )  # fmt: skip
    layer.expert_bias.normal_(std=0.1)
    x, mask = torch.randn(9, 16, device=where), torch.arange(9, device=where) < 7
    y, balance = layer(x, mask, return_balance=True)
    logits = x[:7] @ layer.router.T
    best = (logits.sigmoid() + layer.expert_bias).view(7, 4, 2).sum(-1).argmax(-1)
    chosen = torch.arange(8, device=where) // 2 == best[:, None]
    weights = torch.nn.functional.normalize(logits.sigmoid() * chosen, p=1)
    inner = torch.einsum("th,eih->tei", x[:7], layer.gate_up).relu().square()
    expected = torch.einsum("te,tei,ehi->th", weights, inner, layer.down)
    expected = expected + (x[:7] @ layer.shared_gate_up.T).relu().square() @ layer.shared_down.T
    z_loss = logits.logsumexp(-1).square().mean()
    torch.testing.assert_close((y[:7], balance.z_loss, balance.load), (expected, z_loss, chosen.sum(0).int()))
    losses = y.sum() + balance.z_loss, expected.sum() + z_loss
    torch.testing.assert_close(*(torch.autograd.grad(loss, list(layer.parameters())) for loss in losses))


def test_a_bias_that_is_assigned_from_16_bits_still_takes_small_steps():
    layer = tw.nn.MoE(8, 8, 2, 1, balance_bias=True, device="meta")
    saved = {key: torch.ones(x.shape, dtype=torch.bfloat16) for key, x in layer.state_dict().items()}
    layer.load_state_dict(saved, assign=True)
    layer.update_bias(torch.tensor([1, 0]))
    torch.testing.assert_close(layer.expert_bias.float(), torch.tensor([0.999, 1.001]))


def test_the_bias_steps_towards_an_even_load_and_stays_float32():
    layer = tw.nn.MoE(8, 8, 4, 1, balance_bias=True)
    layer.expert_bias.fill_(1.001)
    layer.bfloat16().update_bias(torch.tensor([9, 3, 0, 0]))
    torch.testing.assert_close(layer.expert_bias, torch.tensor([1.0, 1.001, 1.002, 1.002]))
    plain = tw.nn.MoE(8, 8, 4, 1)
    assert list(plain.state_dict()) == ["router", "gate_up", "down"]
    with pytest.raises(ValueError, match="balance_bias=True"):
        plain.update_bias(torch.ones(4))
