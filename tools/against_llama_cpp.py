"""Compares token ids, logits and perplexity with llama.cpp's, on the same GGUF files. CI does not run this.

python tools/against_llama_cpp.py LLAMA_CPP_BIN SCRATCH [--device NAME] [--only tokens twins converted smollm]

`converted` runs llama.cpp's own converter: put its source folder, and the gguf-py there, on PYTHONPATH.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))

import gguf
import numpy as np
from checkpoints import edit_json, save_model, save_tokenizer, their_logits
from families import MODELS
from gguf_files import TWINS, convert, vocabulary
from gguf_vocabularies import KINDS, SIZE, TEXTS, UNSEEN, save_vocabulary
from huggingface_hub import snapshot_download
from real_checkpoints import SMOLLM

import tilewright as tw
from tilewright.llm.perplexity import log_likelihoods

CHUNK, CHUNKS = 256, 4
PROSE = Path(__file__).parents[1] / "docs" / "architecture.md"
PROMPT = "The quick brown fox jumps over"
SAMPLE = "".join(TEXTS + UNSEEN[1:]).replace("\0", "")


def llama(tool, *arguments):
    command = [str(part) for part in (options.programs / f"llama-{tool}", *arguments)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr[-2000:]}")
    return result


def same_ids(model, path, text):
    (file := options.scratch / "text.txt").write_bytes(text.encode())
    theirs = json.loads(llama("tokenize", "-m", path, "-f", file, "--ids", "--no-escape", "--log-disable").stdout)
    return model.tokenize(text) == theirs, f"{len(theirs)} ids"


def tokens():
    for kind in (*KINDS, "default"):
        folder = save_model(options.scratch / kind, vocab_size=SIZE)
        save_vocabulary(folder, kind if kind in KINDS else "gpt-2")
        path = convert(folder, folder / "m.gguf", pre=kind)
        # llama.cpp only approximates these patterns, and cuts words at combining marks.
        text = SAMPLE.replace("नमस्ते", "") if kind in ("tekken", "gpt-4o") else SAMPLE
        yield kind, *same_ids(tw.load(path, device="cpu"), path, text)


def twins():
    """The last token's logits. llama.cpp has no window in its llama or phi3, and its GELU is a table of float16."""
    for name in sorted(set(TWINS) - {"mistral_windowed", "phi3_windowed"}):
        family, changes = TWINS[name]
        folder = save_tokenizer(save_model(options.scratch / name, family, **changes))
        path = convert(folder, folder / "m.gguf")
        model = tw.load(path, device=options.device)
        error = np.abs(model.logits(model.tokenize(PROMPT))[-1] - last_logits(path)).max()
        yield name, error < 5e-3, f"logits within {error:.1e}"


def last_logits(path):
    exact = "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1
    # Its context chooses LongRoPE's factors, and is padded to 256.
    llama("debug", "-m", path, "-p", PROMPT, "--save-logits", "--logits-output-dir", path.parent, "-c", 256, *exact)
    return np.fromfile(path.parent / f"llamacpp-{path.stem}.bin", "f4")


def converted():
    """Our logits from the converter's file, against transformers' from the folder and llama.cpp's from that file."""
    for name in options.models or [name for name, tiny in MODELS.items() if tiny.gguf]:
        # The converter cuts Gemma's embedding to its own count of the tokenizer's tokens.
        sizes = dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), 262) if name.startswith("gemma") else {}
        folder = save_tokenizer(MODELS[name].save(options.scratch / name, **sizes))
        model = tw.load(path := run_converter(folder), device=options.device)
        ours = model.logits(tokens := model.tokenize(PROMPT))
        errors = np.abs(ours - their_logits(folder, tokens)).max(), np.abs(ours[-1] - last_logits(path)).max()
        yield (
            name,
            errors[0] < 5e-4 and errors[1] < 2e-2,
            "within {:.1e} of transformers, {:.1e} of llama.cpp".format(*errors),
        )


def run_converter(folder):
    from conversion import get_model_class
    from conversion.base import ModelBase, ModelType, get_model_architecture

    config = json.loads((folder / "config.json").read_text())
    options = {}
    # The converter knows these only as they were published.
    if config["model_type"] == "granitemoehybrid":
        types = ["attention" if "full" in each else "mamba" for each in config["layer_types"]]
        edit_json(folder / "config.json", layer_types=types)
    elif config["model_type"] == "glm4_moe_lite":
        # Without this, llama.cpp knows its routing only by the published model's sizes.
        edit_json(folder / "config.json", scoring_func="sigmoid")
    elif "mlp" in config.get("layers_block_type", ()):
        pattern = "".join({"lin": "M", "ful": "*", "mlp": "-"}[each[:3]] for each in config["layers_block_type"])
        removed = "layers_block_type", *(key for key in config if re.search("expert|moe|group$", key))
        edit_json(folder / "config.json", *removed, hybrid_override_pattern=pattern, num_hidden_layers=len(pattern))
        # Read through transformers, it would gain the default experts.
        options = {"hparams": json.loads((folder / "config.json").read_text())}
    kind = get_model_class(get_model_architecture(ModelBase.load_hparams(folder, False), ModelType.TEXT))
    # A tiny model has no layers that draft further tokens, and no tokenizer that the converter knows.
    kind.no_mtp = True
    converter = kind(folder, gguf.LlamaFileType.ALL_F32, folder / "converted.gguf", eager=True, **options)

    def set_vocab():
        for key, value in vocabulary(folder, "gpt-2", config.get("text_config", config)["vocab_size"]).items():
            if value is not None:
                kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
                converter.gguf_writer.add_key_value(key, value, kind)

    converter.set_vocab = set_vocab
    # Likewise it knows a model with no low-rank queries only by its depth.
    if config.get("q_lora_rank", 0) is None:
        converter.gguf_writer.add_q_lora_rank(0)
    converter.write()
    return converter.fname_out


def smollm():
    folder = Path(snapshot_download(SMOLLM, allow_patterns=["*.safetensors", "*.json"], ignore_patterns="*/*"))
    floats = convert(folder, options.scratch / "f16.gguf", types=lambda _: "F16", pre="smollm")
    path = options.scratch / "q4_k_m.gguf"
    llama("quantize", floats, path, "Q4_K_M", 1)
    model, text = tw.load(path, device=options.device, dtype=options.dtype), PROSE.read_text()
    yield "SmolLM2's tokenizer", *same_ids(model, path, text + SAMPLE.replace("\x7f", ""))

    sizes = "-c", CHUNK, "-b", CHUNK, "--chunks", CHUNKS, "-t", 1
    log = llama("perplexity", "-m", path, "-f", PROSE, "--no-escape", *sizes)
    theirs = float(re.search(r"PPL = ([\d.]+)", log.stdout + log.stderr)[1])
    # As llama.cpp does, this scores only the second half of each chunk.
    chunks = np.reshape(model.tokenize(text)[: CHUNKS * CHUNK], (CHUNKS, CHUNK))
    ours = np.exp(-np.mean([log_likelihoods(model, ids)[CHUNK // 2 :] for ids in chunks.tolist()]))
    yield (
        f"SmolLM2 in Q4_K_M and {model.dtype}",
        abs(ours / theirs - 1) < 0.01,
        f"perplexity {ours:.3f}, theirs {theirs:.3f}",
    )


if __name__ == "__main__":
    checks = {check.__name__: check for check in (tokens, twins, converted, smollm)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder that holds llama-quantize")
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", help="for SmolLM2")
    parser.add_argument("--only", nargs="+", choices=checks, default=checks)
    parser.add_argument("--models", nargs="+", choices=MODELS, help="for `converted`")
    options = parser.parse_args()
    options.scratch.mkdir(parents=True, exist_ok=True)
    failures = 0
    for check in options.only:
        for subject, agrees, detail in checks[check]():
            print(f"{'ok' if agrees else 'DIFFERS':8}{subject}: {detail}", flush=True)
            failures += not agrees
    sys.exit(bool(failures))
