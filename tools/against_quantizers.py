"""Checks that Tilewright reads the values that each quantiser's own library does, on a tiny model.

    python tools/against_quantizers.py [gptqmodel] [auto_round] [awq] [modelopt] [transformers]

Each library writes checkpoints and reads them back, and also reads those that the tests' writers make. Install
gptqmodel, auto-round, autoawq and nvidia-modelopt in an environment of their own. None needs a GPU.
compressed-tensors is checked by the tests themselves.
"""

import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from checkpoints import save_model, save_tokenizer
from published import METHODS, Method, publish

from tilewright.llm.loading.loader import _plan_folder
from tilewright.llm.loading.plan import Placement

# What was checked, its folder, and each quantised matrix as the library reads it.
Checks = Iterator[tuple[str, Path, dict[str, torch.Tensor]]]

SAMPLES = torch.randint(3, 259, (8, 1, 64), generator=torch.Generator().manual_seed(0))


def with_gptqmodel(original: Path, fresh: Callable[[], Path]) -> Checks:
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    def read(folder: Path) -> dict[str, torch.Tensor]:
        model = GPTQModel.load(str(folder), device="cpu", backend=BACKEND.GPTQ_TORCH, dtype=torch.float16).model
        return {name: each.dequantize_weight().T for name, each in model.named_modules() if hasattr(each, "qweight")}

    for settings in (
        {"bits": 4, "group_size": 128},
        {"bits": 4, "group_size": 32, "sym": False, "desc_act": True},
        {"bits": 4, "group_size": -1, "sym": False, "format": "gptq_v2", "act_group_aware": False},
        {"bits": 8, "group_size": 64, "sym": False, "dynamic": {r"+:.*up_proj": {"bits": 4}, r"-:.*v_proj": {}}},
    ):
        model = GPTQModel.load(str(original), QuantizeConfig(**settings, device="cpu", offload_to_disk=False))
        model.quantize([{"input_ids": each, "attention_mask": torch.ones_like(each)} for each in SAMPLES])
        model.save(str(folder := fresh()))
        yield str(settings), folder, read(folder)
    for name in ("gptq", "gptq v2", "gptq in 8 bits", "gptq by channel", "gptq with act-order"):
        # It refuses asymmetric v1 from any other writer, as older ones damaged a zero point of 0.
        method = METHODS[name]._replace(config=METHODS[name].config | {"meta": {"quantizer": ["gptqmodel:7.0.0"]}})
        folder, _ = publish(original, fresh(), method)
        yield f"the tests' {name}", folder, read(folder)


def with_auto_round(original: Path, fresh: Callable[[], Path]) -> Checks:
    from auto_round import AutoRound

    def read(folder: Path) -> dict[str, torch.Tensor]:
        settings = transformers.AutoRoundConfig(backend="torch")
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings)
        layers = {name: each for name, each in model.named_modules() if hasattr(each, "qweight")}
        return {name: each(torch.eye(each.infeatures, dtype=torch.float16)).T for name, each in layers.items()}

    for format, settings in (
        ("auto_round", {"sym": True, "layer_config": {"model.layers.0.mlp.up_proj": {"bits": 8}}}),
        ("auto_round", {"sym": False}),
        ("auto_gptq", {"sym": True}),
        ("auto_awq", {"sym": False}),
    ):
        rounder = AutoRound(str(original), iters=0, disable_opt_rtn=True, group_size=32, device_map="cpu", **settings)
        rounder.quantize_and_save(str(root := fresh()), format=format)
        folder = next(root.rglob("config.json")).parent
        is_awq = "awq" in (folder / "config.json").read_text()
        yield f"{format} {settings}", folder, (_read_awq if is_awq else read)(folder)


def _read_awq(folder: Path) -> dict[str, torch.Tensor]:
    from awq.utils.packing_utils import dequantize_gemm

    tensors = _saved(folder)
    return {
        stem: dequantize_gemm(*(tensors[f"{stem}.{key}"] for key in ("qweight", "qzeros", "scales")), 4, 32).T
        for stem in _stems(tensors, ".qweight")
    }


def with_awq(original: Path, fresh: Callable[[], Path]) -> Checks:
    from awq.modules.linear.gemm import WQLinear_GEMM

    def write(weight: torch.Tensor) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
        layer = torch.nn.Linear(*reversed(weight.shape), bias=False)
        layer.weight.data = weight
        low, high = weight.unflatten(1, (-1, 32)).aminmax(dim=-1)
        scales = ((high - low) / 14).half().T
        return WQLinear_GEMM.from_linear(layer, 4, 32, False, scales, (-low.T / scales).round()).state_dict(), weight

    for name, method in ("its packer", Method(METHODS["awq"].config, write, None)), ("the tests' awq", METHODS["awq"]):
        folder, _ = publish(original, fresh(), method)
        yield name, folder, _read_awq(folder)


def with_modelopt(original: Path, fresh: Callable[[], Path]) -> Checks:
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    def read_one(tensors: dict[str, torch.Tensor], name: str) -> torch.Tensor:
        codes, scales = tensors[name], tensors[f"{name}_scale"]
        if codes.dtype == torch.uint8:
            packed = NVFP4QTensor(torch.Size((len(codes), 2 * codes.shape[1])), torch.float32, codes)
            return packed.dequantize(scale=scales, double_scale=tensors[f"{name}_scale_2"], block_sizes={-1: 16})
        packed = FP8QTensor(codes.shape, torch.float32, codes)
        if scales.squeeze().ndim == 2 or scales.ndim == 4:
            return packed.dequantize(scale=scales.reshape(len(codes) // 128, -1), block_sizes={-1: 128, -2: 128})
        return packed.dequantize(scale=scales.reshape(-1, 1))

    def read(folder: Path) -> dict[str, torch.Tensor]:
        tensors = _saved(folder)
        return {stem: read_one(tensors, f"{stem}.weight") for stem in _stems(tensors, ".weight_scale")}

    for name in ("FP8_DEFAULT", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_2D_BLOCKWISE_WEIGHT_ONLY", "NVFP4_DEFAULT", "mixed"):
        model = transformers.AutoModelForCausalLM.from_pretrained(original, dtype=torch.bfloat16)
        settings = getattr(quantization, f"{'NVFP4_DEFAULT' if name == 'mixed' else name}_CFG")
        fp8 = [
            {"quantizer_name": f"*_attn*{side}_quantizer", "cfg": {"num_bits": (4, 3)}} for side in ("weight", "input")
        ]
        settings = settings | {"quant_cfg": [*settings["quant_cfg"], *fp8 * (name == "mixed")]}
        quantization.quantize(model, settings, lambda model: model(SAMPLES[0]))
        # Exporting runs the model once, and only a GPU can round to FP4 there.
        model.forward = lambda *_, **__: None
        export_hf_checkpoint(model, export_dir=(folder := fresh()))
        yield name, folder, read(folder)
    for name in ("modelopt fp8", "modelopt nvfp4"):
        folder, _ = publish(original, fresh(), METHODS[name])
        yield f"the tests' {name}", folder, read(folder)


def with_transformers(original: Path, fresh: Callable[[], Path]) -> Checks:
    from transformers.integrations.finegrained_fp8 import Fp8Quantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    def its_own(**options: object) -> Method:
        settings = transformers.FineGrainedFP8Config(**options)
        packer = Fp8Quantize(FineGrainedFP8HfQuantizer(settings))
        return Method(settings.to_dict(), lambda weight: (packer.convert({"": weight}), weight), None)

    methods = {str(each): its_own(**each) for each in ({}, {"scale_fmt": "ue8m0"}, {"weight_block_size": None})}
    methods |= {f"the tests' {name}": METHODS[name] for name in ("fp8 by block", "fp8 with ue8m0", "fp8 by tensor")}
    for name, method in methods.items():
        folder, _ = publish(original, fresh(), method)
        # With no GPU it decodes as it loads.
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        yield name, folder, {key: each.weight for key, each in model.named_modules() if key.endswith("_proj")}


def _saved(folder: Path) -> dict[str, torch.Tensor]:
    return {name: x for path in folder.glob("*.safetensors") for name, x in safetensors.torch.load_file(path).items()}


def _stems(tensors: dict[str, torch.Tensor], suffix: str) -> list[str]:
    return [name.removesuffix(suffix) for name in tensors if name.endswith(suffix)]


def differing(folder: Path, theirs: dict[str, torch.Tensor]) -> list[str]:
    """Ours are rounded to the dtype in which the library decodes. A product of three floats may differ by a bit."""
    tensors, found = _plan_folder(folder).tensors.tensors, []
    quantised = {name.removesuffix(".weight") for name, stored in tensors.items() if not stored.encoding.dtype}
    if not quantised or quantised != theirs.keys():
        return ["the set of quantised layers"]
    for stem, expected in theirs.items():
        stored = tensors[f"{stem}.weight"]
        ours = torch.from_numpy(np.concatenate([stored.values(piece) for piece in stored.pieces()]))
        if not torch.allclose(ours.to(expected.dtype), expected, rtol=2**-22, atol=0):
            found.append(stem)
    return found


LIBRARIES = {
    each.__name__.removeprefix("with_"): each
    for each in (with_gptqmodel, with_auto_round, with_awq, with_modelopt, with_transformers)
}


def main() -> int:
    results = []
    with tempfile.TemporaryDirectory() as root:
        original = save_model(Path(root, "original"), num_hidden_layers=1, hidden_size=256, intermediate_size=384)
        save_tokenizer(original)
        for library in sys.argv[1:] or LIBRARIES:
            for name, folder, theirs in LIBRARIES[library](original, lambda: Path(tempfile.mkdtemp(dir=root))):
                results.append(differing(folder, theirs))
                print(f"{'DIFFERS' if results[-1] else 'same'}: {library}, {name}", *results[-1], end="; ")
                print("held in", Placement("float16", None).description(_plan_folder(folder).requests), flush=True)
    return int(any(results))


if __name__ == "__main__":
    sys.exit(main())
