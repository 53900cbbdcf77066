"""The stream of batches that fills a model's arrays, when it is cut short, shared, or split between buffers."""

import contextlib
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from checkpoints import save_model
from cycles import without_cycle_collector
from gguf_files import convert

import tilewright as tw
from tilewright.llm.loading import file_tensor, upload
from tilewright.runtime.rules import forced
from tilewright.runtime.torch import CudaDevice
from tilewright.runtime.webgpu.transfer import MappedStaging


@pytest.fixture(scope="module")
def gguf_file(tmp_path_factory):
    sizes = {"hidden_size": 96, "intermediate_size": 160, "head_dim": 24, "vocab_size": 301, "num_hidden_layers": 1}
    folder = save_model(tmp_path_factory.mktemp("m"), **sizes)
    # Rows of 102 bytes, so that batches end inside a word.
    return convert(folder, folder / "m.gguf", types=lambda name: "F16" if name == "token_embd.weight" else "Q8_0")


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr(file_tensor, "_PIECE_ELEMENTS", 96 * 37)
    monkeypatch.setattr(upload, "_BATCH_BYTES", 100)


def head(path, device, **options):
    weight = tw.load(path, device=device, dtype="float32", **options)._decoder.head
    return tw.to_numpy(weight.dequantize() if isinstance(weight, tw.Quantized) else weight)


def test_batches_that_straddle_buffers(gguf_file, webgpu):
    with forced({"webgpu.device.binding_bytes": 1 << 14}):
        np.testing.assert_array_equal(head(gguf_file, webgpu), head(gguf_file, "cpu"))


def test_threads_load_at_once(gguf_file, webgpu):
    with ThreadPoolExecutor(3) as threads:
        for found in threads.map(head, [gguf_file] * 3, [webgpu] * 3):
            np.testing.assert_array_equal(found, head(gguf_file, "cpu"))


@pytest.mark.parametrize("cause", [tw.FileFormatError, KeyboardInterrupt, MemoryError])
def test_a_load_that_ends_half_way_keeps_no_array(cause, gguf_file, webgpu, tmp_path, monkeypatch):
    path, arrays, place = tmp_path / "m.gguf", [], upload.Uploader._place
    path.write_bytes(gguf_file.read_bytes())

    def watched(uploader, request):
        array = place(uploader, request)
        arrays.append(weakref.ref((array.parts[0].words if isinstance(array, tw.Quantized) else array).allocation))
        return array

    def progress(done, total):
        if cause is tw.FileFormatError:
            os.truncate(path, 20_000)
        elif done > total // 2:
            raise cause

    monkeypatch.setattr(upload.Uploader, "_place", watched)
    with without_cycle_collector():
        try:
            head(path, webgpu, progress=progress)
        except cause:
            # Here a program would try a smaller model.
            assert cause is not MemoryError or not any(each() for each in arrays)
        assert arrays and not any(each() for each in arrays)
    monkeypatch.setattr(upload.Uploader, "_place", place)
    np.testing.assert_array_equal(head(gguf_file, webgpu), head(gguf_file, "cpu"))


def test_mapped_memory_lasts_while_a_thread_fills_it(gguf_file, webgpu, monkeypatch):
    """As when a second Ctrl-C ends the wait for the threads."""
    resume, buffers, were_alive, pools = threading.Event(), {}, [], []
    open_staging = MappedStaging.open

    def opened(staging):
        if buffers:
            raise KeyboardInterrupt
        host = open_staging(staging)
        buffers[host.ctypes.data] = weakref.ref(staging._buffer)
        return host

    def read_into(rows, _):
        resume.wait()
        were_alive.append(buffers[rows.ctypes.data]() is not None)

    monkeypatch.setattr(MappedStaging, "open", opened)
    monkeypatch.setattr(upload, "read_into", read_into)
    monkeypatch.setattr(upload, "_THREADS", 2)
    monkeypatch.setattr(ThreadPoolExecutor, "__exit__", lambda pool, *_: pools.append(pool))
    try:
        with contextlib.suppress(KeyboardInterrupt):
            head(gguf_file, webgpu)
    finally:
        resume.set()
    pools[-1].shutdown()
    assert were_alive == [True]


def test_a_load_in_inference_mode(gguf_file, triton_device):
    with torch.inference_mode():
        found = head(gguf_file, triton_device)
    np.testing.assert_array_equal(found, head(gguf_file, "cpu"))


@pytest.mark.gpu
def test_a_load_keeps_no_pinned_memory(gguf_file, monkeypatch):
    staging = CudaDevice.staging
    monkeypatch.setattr(CudaDevice, "staging", lambda device, _: staging(device, 32 << 20))
    tw.load(gguf_file, device="cuda")
    assert torch.cuda.host_memory_stats()["allocated_bytes.current"] < 32 << 20
