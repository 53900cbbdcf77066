"""Runs each page's code blocks as a reader would: in order, in one namespace, in a folder of their own.

| block | what is done |
|---|---|
| `python` | it runs |
| one that opens with a comment naming a path under src/ | it is added to the package, as that file |
| `diff` | it is applied to the modules that it names |
| `sh` | each `tilewright` line runs, cut short, but for `check` and `bench` of ops that the page did not add |
| `tilewright serve` in one | it runs until the page ends, on a free port, which then stands for port 8000 |
| `json5` | it makes a field |
| `python signature`, `text` | test_mentions.py compares it with the code, as it does every command |
"""

import contextlib
import io
import os
import re
import shlex
import shutil
import sys
from pathlib import Path
from unittest import mock

import huggingface_hub.constants
import manual
import numpy as np
import pytest
import torch
from chats import FORMATS
from checkpoints import edit_json
from gguf_files import convert
from loras import save_lora
from overlay import Overlay
from PIL import Image
from real_checkpoints import GRANITE
from servers import serve_command

import tilewright as tw
from tilewright.cli.commands import build_app

HAS_CUDA = torch.cuda.is_available()
pytestmark = [pytest.mark.gpu] if HAS_CUDA else []

FOLDERS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "owner/repo")
GGUFS = ("gemma-3-1b-it-Q4_K_M.gguf", "owner/repo/m-Q4_K_M.gguf")
TETRAHEDRON = "v 0 0 0\nv 1 0 0\nv 0 1 0\nv 0 0 1\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n"
# What torchrun would set, for one rank.
ONE_RANK = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "GLOO_SOCKET_IFNAME": "lo"}
# What is added to a command that has this word.
CUT_SHORT = {
    "generate": "--max-tokens 4",
    "chat": "--max-tokens 4",
    "fit": "--steps 60 --batch 256",
    "finetune": "--steps 2",
    "mesh.obj": "--resolution 16",
}
# These set up or test a checkout, or need llama.cpp. tests/cli/test_install.py installs the package.
NOT_RUN = ("source", "pip", "python3", "python", "micromamba", "scripts/test")
SERVER = "127.0.0.1:8000"
COMPARED = ("python signature", "text")


@pytest.fixture(scope="module")
def stand_ins(tiny_llama, tmp_path_factory):
    """Tiny files under the names that the pages use. A folder takes precedence over a hub name."""
    folder = tmp_path_factory.mktemp("stand_ins")
    for name in FOLDERS:
        shutil.copytree(tiny_llama, folder / name)
    (shutil.copytree(tiny_llama, folder / GRANITE) / "chat_template.jinja").write_text(FORMATS["granite"][0])
    edit_json(folder / GRANITE / "config.json", max_position_embeddings=1024)
    for name in "owner/sql-lora", "owner/poems-lora":
        save_lora(tiny_llama, folder / name)
    for name in GGUFS:
        convert(tiny_llama, folder / name)
    Image.fromarray(np.arange(192, dtype=np.uint8).reshape(8, 8, 3)).save(folder / "photo.jpg")
    (folder / "text.txt").write_text("The sky is blue.")
    (folder / "data.jsonl").write_text('{"text": "The sky is blue."}')
    (folder / "mesh.obj").write_text(TETRAHEDRON)
    return folder


@pytest.fixture
def overlay(stand_ins, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "reader"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with contextlib.ExitStack() as undo, mock.patch.dict(os.environ, ONE_RANK), torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield Overlay(tmp_path, undo)


def run_command(line, names, overlay):
    words, settings = shlex.split(line, comments=True), {}
    while words and "=" in words[0]:
        settings.update([words.pop(0).split("=")])
    if not words or words[0] in NOT_RUN:
        return
    assert words[0] == "tilewright", f"nothing runs or excuses `{line}`"
    if words[1] in ("check", "bench") and not overlay.added:
        return
    if words[1] == "serve":
        names["__server__"] = names["__undo__"].enter_context(serve_command(*words[2:], **settings)).address
        return
    if HAS_CUDA and settings.pop("TRITON_INTERPRET", None):
        # Triton has been imported for real, so the same kernels run on the GPU.
        words[words.index("interpreter")] = "cuda"
    words += [option for word in words for option in CUT_SHORT.get(word, "").split()]
    stdin = io.TextIOWrapper(io.BytesIO(b"Why?\n"))
    with mock.patch.dict(os.environ, settings), mock.patch.multiple(sys, argv=words, stdin=stdin):
        assert not build_app()(words[1:], standalone_mode=False), line


def run_block(page, block, names, overlay):
    if path := re.match(r"(?:#|//) (src/\S+)\n", block.text):
        overlay.add(path[1], block.text[path.end() :])
    elif block.kind == "python":
        # The blank lines make a traceback point into the page.
        text = block.text.replace(SERVER, names["__server__"]) if SERVER in block.text else block.text
        exec(compile("\n" * (block.line - 1) + text, page, "exec"), names)
    elif block.kind == "diff":
        overlay.edit(block.text)
    elif block.kind == "sh":
        for line in block.text.splitlines():
            run_command(line, names, overlay)
    elif block.kind == "json5":
        Path("field.json").write_text(block.text)
        tw.Field(3, 1, "field.json", device="cpu")
    else:
        assert block.kind in COMPARED, f"{page.name}, line {block.line}: nothing runs a block of kind {block.kind!r}"


@pytest.mark.parametrize("page", list(filter(manual.blocks, manual.PAGES)), ids=lambda page: page.name)
def test_page(page, overlay):
    with contextlib.ExitStack() as undo:
        names = {"__name__": "__main__", "__undo__": undo}
        for block in manual.blocks(page):
            run_block(page, block, names, overlay)
