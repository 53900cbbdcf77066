"""Compiling ahead, with a stand-in for the compiler, which needs a GPU."""

import contextlib
import time

import pytest
import torch
from checkpoints import TOKENS

import tilewright as tw
from tilewright.llm.engine.request import Sampling
from tilewright.runtime.fast_path import private
from tilewright.runtime.triton import compiling
from tilewright.runtime.triton.launch import intercepted, launch, triton_lock


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_the_lock_is_held_for_launchers_and_not_for_progress(is_interrupted, monkeypatch):
    """A callback that launched a new kernel would wait for the lock for ever."""
    built, told = [], []

    def build(_):
        time.sleep(0.02)
        built.append(triton_lock.locked())

    def progress(done, total):
        told.append((done, total, triton_lock.locked()))
        if is_interrupted:
            raise KeyboardInterrupt

    monkeypatch.setattr(compiling, "_compile", lambda *_: None)
    monkeypatch.setattr(private, "start_triton", lambda: None)
    monkeypatch.setattr(private, "build_launcher", build)
    ending = pytest.raises(KeyboardInterrupt) if is_interrupted else contextlib.nullcontext()
    with ending, compiling.compiling(progress) as rehearse:
        rehearse(lambda: [launch(print, 1, torch.zeros(4), SIZE=size) for size in (1, 2, 2, 3)])
    assert told[-1] == (len(built), 3, False) and not any(is_locked for *_, is_locked in told)
    assert all(built) and (is_interrupted or len(built) == 3)


def test_a_rehearsal_changes_no_reply(tiny_llama, triton_device):
    model, kernels = tw.load(tiny_llama, device=triton_device), []
    with intercepted(lambda kernel, *_: kernels.append(kernel)):
        model.engine.rehearse(Sampling(0.7, top_k=20, top_p=0.9))
    assert kernels and model.engine.statistics.held_bytes == 0
    expected = tw.load(tiny_llama, device="cpu").generate(TOKENS[:3], max_tokens=2)
    assert model.generate(TOKENS[:3], max_tokens=2).tokens == expected.tokens
