"""The loss and every gradient of a packed batch, against transformers with PEFT on each sequence alone."""

import warnings

import checkpoints
import gguf_files
import numpy as np
import peft
import published
import pytest
import torch
import transformers
from families import MODELS
from transformers.conversion_mapping import _MODEL_TO_CONVERSION_PATTERN

import tilewright as tw
from tilewright.finetune import folder, lora, mixers
from tilewright.finetune.batches import Sequence
from tilewright.finetune.ranks import Ranks, training_device
from tilewright.finetune.trainer import Trainer
from tilewright.llm.loading.loader import load_decoder, plan_checkpoint
from tilewright.llm.models.layers import Projection
from tilewright.llm.models.rewrite import parts_of
from tilewright.runtime.rules import forced

HAS_CUDA = torch.cuda.is_available()
OLDER = [*checkpoints.FAMILIES, *checkpoints.MULTIMODAL]
# It has attention, a scan and experts. With a GPU, every packed model runs on the kernels.
IN_SOFTWARE = "test_a_packed_gguf[interpreter-granitemoehybrid]"


@pytest.fixture(params=["cpu", pytest.param("cuda" if HAS_CUDA else "interpreter", marks=[pytest.mark.gpu] * HAS_CUDA)])
def on(request, monkeypatch):
    if request.param == "cpu":
        request.getfixturevalue("on_cpu")
        # Sequences then start inside chunks, and span several.
        monkeypatch.setattr(mixers, "_CHUNK", 4)
    elif request.param == "interpreter" and request.node.name != IN_SOFTWARE:
        pytest.skip("needs a GPU: in software, other models and the ops' cases cover these kernels")
    return request.param


def batch_of(*lengths):
    rng = np.random.default_rng(0)
    return [[Sequence(rng.integers(3, 250, n), (np.arange(n) % 3 != 0) | (np.arange(n) == n - 1))] for n in lengths]


def trainer_for(source, on, dtype="float32", length=20, quantize=None):
    plan = plan_checkpoint(source, None)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*no kernel takes")
        decoder = load_decoder(str(source), plan, training_device(on), dtype, quantize, None)
    trainer = Trainer(decoder, plan.config, 8, 12, 0, length, Ranks())
    # With B at zero, A would have no gradient.
    values = 0.06 * torch.randn(trainer.lora.parameters.shape, generator=torch.Generator().manual_seed(0))
    trainer.lora.parameters.copy_(values)
    trainer.lora.refresh()
    return trainer, decoder


def their_gradients(base, adapter, batch):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        model = peft.PeftModel.from_pretrained(base, adapter, is_trainable=True, torch_device="cpu").eval()
    losses = []
    for ((tokens, is_scored),) in batch:
        logits = model(input_ids=torch.tensor(tokens)[None], use_cache=False).logits[0, :-1].float()
        losses.append(
            torch.nn.functional.cross_entropy(logits, torch.tensor(tokens[1:]), reduction="none")[is_scored[1:]]
        )
    (loss := torch.cat(losses).mean()).backward()
    return loss.item(), {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


def their_base(dense, dtype=torch.float32):
    """The class that a user would load."""
    config, options = transformers.AutoConfig.from_pretrained(dense), {"experts_implementation": "eager"}
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return checkpoints.their_model(dense, dtype)
    return transformers.AutoModelForCausalLM.from_pretrained(dense, dtype=dtype, attn_implementation="eager", **options)


def assert_gradients(source, base, on, tmp_path, narrow_base=None, root=None):
    dtype = "float32" if narrow_base is None else "bfloat16"
    lengths = (300, 2, 70, 150) if on == "cuda" else (12, 2, 7, 11) if on == "cpu" else (7, 4)
    # Phi-3 takes other frequencies past its trained length.
    batch = batch_of(*(min(n, 32) if base.config.model_type == "phi3" else n for n in lengths))
    trainer, decoder = trainer_for(source, on, dtype, 380 if on == "cuda" else 20)
    loss = trainer.backward(batch).item()
    if root:
        trainer.lora.shapes, trainer.lora._starts = (
            {root + name.removeprefix("model."): value for name, value in table.items()}
            for table in (trainer.lora.shapes, trainer.lora._starts)
        )
    (adapter := tmp_path / "adapter").mkdir(exist_ok=True)
    folder.write_adapter(adapter, trainer.lora, str(source), None)
    their_loss, theirs = their_gradients(base, adapter, batch)
    ours = {
        f"base_model.model.{name}.lora_{letter}.default.weight": gradient
        for name, pair in trainer.lora.matrices(trainer.lora.gradient.cpu()).items()
        for letter, gradient in zip("AB", pair, strict=True)
    }
    assert ours.keys() == theirs.keys()
    # PEFT 0.19 to 0.21 would drop these.
    if _MODEL_TO_CONVERSION_PATTERN.get(base.config.model_type) == "qwen2_moe":
        assert not [name for name in trainer.lora.shapes if name.endswith((".gate_proj", ".up_proj", ".down_proj"))]

    def errors(gradients):
        return {name: ((gradients[name] - theirs[name]).norm() / theirs[name].norm()).item() for name in theirs}

    if dtype == "float32":
        assert loss == pytest.approx(their_loss, rel=2e-5)
        assert {name: error for name, error in errors(ours).items() if not error < 2e-4} == {}
    else:
        narrow = their_gradients(narrow_base, adapter, batch)[1]
        for summary in (np.median, np.max):
            assert summary(list(errors(ours).values())) < 2 * summary(list(errors(narrow).values()))
    return decoder


def saved(name, path, **changes):
    return MODELS[name].save(path, **changes) if name in MODELS else checkpoints.save_model(path, name, **changes)


@pytest.mark.parametrize("on", ["cpu"], indirect=True)
@pytest.mark.parametrize("name", [*OLDER, *MODELS])
def test_a_dense_checkpoint(name, on, tmp_path):
    dense = saved(name, tmp_path / "model")
    assert_gradients(dense, their_base(dense), on, tmp_path)


def two_valued(tensors):
    """Q8_0 and Q4_1 hold such a matrix exactly, however a converter moves its entries."""
    for name, x in tensors.items():
        if x.ndim > 1 and not any(word in name for word in ("conv1d", "conv.conv", "bias")):
            tensors[name] = torch.where(x > 0, 1.0, -1.0) * 1905 * 2.0 ** (x.std().div(1905).log2().round().item())


@pytest.mark.parametrize("name", [*gguf_files.TWINS, *(name for name, tiny in MODELS.items() if tiny.gguf)])
def test_a_packed_gguf(name, on, tmp_path):
    family, changes = gguf_files.TWINS.get(name, (name, {}))
    dense = saved(family, tmp_path / "model", **changes | ({} if name in MODELS else {"intermediate_size": 64}))
    checkpoints.edit_tensors(dense, two_valued)
    tensors = {}

    def types(name):
        return "F32" if tensors[name].shape[-1] % 32 else "Q4_1" if "ffn_gate" in name or "attn_v" in name else "Q8_0"

    convert = MODELS[name].convert if name in MODELS else gguf_files.convert
    path, base = convert(dense, tmp_path / "m.gguf", types=types, edit=tensors.update), their_base(dense)
    # A GGUF does not say that it came from beside a vision tower. Only the published sizes tell.
    is_unknown = name != "qwen3_vl" and any("language_model" in key for key, _ in base.named_modules())
    with forced({"slabs.max_bytes": 16384, "slabs.row_alignment": 16}):
        decoder = assert_gradients(path, base, on, tmp_path, root="model.language_model." if is_unknown else None)
    assert isinstance(decoder.head, tw.Quantized)
    assert any(isinstance(each.weight, tw.Quantized) for each in parts_of(decoder, Projection))


@pytest.mark.parametrize("name", ["fp8 by block", "modelopt nvfp4", "gptq with act-order", "awq"])
def test_quantised_safetensors(name, on, tmp_path):
    original = checkpoints.save_model(tmp_path / "model", vocab_size=304, **published.SIZES)
    packed, dense = published.publish(original, tmp_path, published.METHODS[name])
    down = assert_gradients(packed, their_base(dense), on, tmp_path).layers[0][1].down
    assert isinstance(down.weight, tw.Quantized) and (down.order is not None) == ("act-order" in name)


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_5", "granite_4_dense", "lfm2"])
def test_bfloat16_is_as_close_to_float32_as_in_transformers(name, on, tmp_path):
    dense = saved(name, tmp_path / "model")
    checkpoints.edit_tensors(dense, lambda all: all.update({key: x.bfloat16().float() for key, x in all.items()}))
    assert_gradients(dense, their_base(dense), on, tmp_path, their_base(dense, torch.bfloat16))


def test_a_recomputation_skips_each_layers_last_matmul(on_cpu, tiny_llama, monkeypatch):
    multiplied, multiply = [], lora.multiply_into
    monkeypatch.setattr(
        lora, "multiply_into", lambda *args, **more: multiplied.append(args[2]) or multiply(*args, **more)
    )
    trainer, decoder = trainer_for(tiny_llama, "cpu")
    trainer.backward(batch_of(9))
    counts = [sum(weight is each.weight for weight in multiplied) for each in parts_of(decoder.layers, Projection)]
    assert counts == [2, 2, 2, 1] * 2
