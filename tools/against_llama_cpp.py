"""Compares token ids, logits and perplexity with llama.cpp's, on the same GGUF files. CI does not run this.

python tools/against_llama_cpp.py LLAMA_CPP_BIN SCRATCH [--device NAME] [--only tokens twins smollm]
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))

import numpy as np
from checkpoints import save_model, save_tokenizer
from gguf_files import TWINS, convert
from gguf_vocabularies import KINDS, SIZE, TEXTS, UNSEEN, save_vocabulary
from huggingface_hub import snapshot_download
from real_checkpoints import SMOLLM

import tilewright as tw
from tilewright.llm.perplexity import log_likelihoods

CHUNK, CHUNKS = 256, 4
PROSE = Path(__file__).parents[1] / "docs" / "architecture.md"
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
    prompt = "The quick brown fox jumps over"
    for name in sorted(set(TWINS) - {"mistral_windowed", "phi3_windowed"}):
        family, changes = TWINS[name]
        folder = save_tokenizer(save_model(options.scratch / name, family, **changes))
        path = convert(folder, folder / "m.gguf")
        exact = "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1
        # Its context chooses LongRoPE's factors, and is padded to 256.
        llama("debug", "-m", path, "-p", prompt, "--save-logits", "--logits-output-dir", folder, "-c", 256, *exact)
        model = tw.load(path, device=options.device)
        error = np.abs(model.logits(model.tokenize(prompt))[-1] - np.fromfile(folder / "llamacpp-m.bin", "f4")).max()
        yield name, error < 5e-3, f"logits within {error:.1e}"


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
    checks = {check.__name__: check for check in (tokens, twins, smollm)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder that holds llama-quantize")
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", help="for SmolLM2")
    parser.add_argument("--only", nargs="+", choices=checks, default=checks)
    options = parser.parse_args()
    options.scratch.mkdir(parents=True, exist_ok=True)
    failures = 0
    for check in options.only:
        for subject, agrees, detail in checks[check]():
            print(f"{'ok' if agrees else 'DIFFERS':8}{subject}: {detail}", flush=True)
            failures += not agrees
    sys.exit(bool(failures))
