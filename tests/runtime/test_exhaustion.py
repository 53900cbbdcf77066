"""Running out of memory is named, gives back what the job took, and leaves the process able to go on."""

import copy
import gc
import itertools
import weakref
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from checkpoints import TOKENS, edit_json
from tiny_field import TINY, batch

import tilewright as tw
from tilewright.errors import is_out_of_memory
from tilewright.runtime.exhaustion import MemoryGuard
from tilewright.runtime.outputs import outputs_from
from tilewright.runtime.registry import get_device
from tilewright.runtime.rules import forced
from tilewright.runtime.shader.memory import Pool

pytestmark = pytest.mark.filterwarnings("error:The CUDA Graph is empty")


@contextmanager
def full_after(count, device):
    """The device has room for `count` more arrays."""
    taken, owner = itertools.count(), get_device(device)

    def limited(allocate, error):
        def attempt(*arguments):
            if next(taken) >= count:
                raise error("CUDA out of memory. Tried to allocate 2.00 MiB")
            return allocate(*arguments)

        return attempt

    def new_tensor(shape, dtype):
        return torch.empty(shape, dtype=getattr(torch, dtype), device=owner.place)

    if owner.info.backend == "triton":
        with outputs_from(limited(new_tensor, torch.OutOfMemoryError)):
            yield
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(owner.pool), "take", limited(Pool.take, MemoryError))
        yield


@contextmanager
def budget(size, device):
    """The device's own allocator refuses to hold `size` bytes more than it now uses."""
    owner = get_device(device)
    gc.collect()
    owner.release_idle()
    if device == "cuda":
        total = torch.cuda.get_device_properties().total_memory
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / total)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        return
    pool, most = owner.pool, owner.pool.held_bytes + size
    create = pool._create_buffer

    def create_within(size):
        if pool.held_bytes + size > most:
            raise MemoryError
        return create(size)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool, "_create_buffer", create_within)
        yield


def test_a_failed_load_holds_nothing_even_inside_its_handler(tiny_llama, webgpu):
    pool = get_device(webgpu).pool
    with budget(200_000, webgpu):
        before = pool.held_bytes
        with pytest.raises(
            tw.OutOfMemoryError, match=r"webgpu:0 is out of memory: .* needs 326.9 kB in float32"
        ) as seen:
            tw.load(tiny_llama, device=webgpu)
        assert seen.tb is not None and pool.held_bytes == before


def test_an_array_that_half_fits_leaves_nothing_behind(webgpu):
    pool = get_device(webgpu).pool
    with budget(10_000, webgpu), forced({"webgpu.device.binding_bytes": 4096}):
        before = pool.held_bytes
        with pytest.raises(tw.OutOfMemoryError, match=r"shape \(4096,\) needs 16.4 kB") as seen:
            tw.zeros(4096, device=webgpu)
        assert seen.tb is not None and pool.held_bytes == before


@pytest.mark.parametrize("job", ["generate", "generate_batch", "logits"])
def test_a_model_works_after_a_failure_at_any_point(tiny_llama, kernel_device, job):
    model, is_gpu = tw.load(tiny_llama, device=kernel_device), get_device(kernel_device).info.is_gpu
    if (kernel_device, job) == ("webgpu", "generate_batch") and not is_gpu:
        pytest.skip("needs a GPU: a batch's shaders are slow to compile in software")
    run = {
        "generate": lambda: model.generate(TOKENS[:3], max_tokens=2, ignore_eos=True).tokens,
        "generate_batch": lambda: [each.tokens for each in model.generate_batch([TOKENS[:3], [5]], max_tokens=2)],
        "logits": lambda: model.logits(TOKENS[:3]).tolist(),
    }[job]
    if kernel_device == "interpreter":
        # It is slow, and only has to show that torch's error is caught.
        with full_after(1, kernel_device), pytest.raises(tw.OutOfMemoryError, match=r"is out of memory: .* not fit"):
            run()
        return
    expected = run()
    for count in itertools.count(0, 1 if is_gpu else 13):
        model.engine._free()
        try:
            with full_after(count, kernel_device):
                assert run() == expected and count > 0
            return
        except tw.OutOfMemoryError as error:
            assert "not fit" in str(error)
            assert run() == expected


def test_the_cache_of_a_failed_reply_is_gone_inside_its_handler(tiny_llama, webgpu):
    model = tw.load(tiny_llama, device=webgpu)
    model.generate(TOKENS[:3], max_tokens=2)
    keys = weakref.ref(model.engine._cache.arrays()[0][0].allocation)
    with full_after(9, webgpu), pytest.raises(tw.OutOfMemoryError, match="a prompt of 3 tokens") as seen:
        model.generate(TOKENS[:3], max_tokens=2)
    assert seen.tb is not None and keys() is None


@pytest.mark.parametrize(
    "device", ["webgpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("vulkan", "cuda"))]
)
def test_a_field_trains_on_as_if_a_failed_batch_had_never_come(device):
    x, target = batch()
    failures = 0
    for count in itertools.count():
        field, spared = (tw.Field(2, 3, TINY, device=device) for _ in range(2))
        for each in field, spared:
            each.step(x, target)
        try:
            # The second step of a size is the one that is recorded.
            with full_after(count, device):
                field.step(x, -100 * target)
            break
        except tw.OutOfMemoryError:
            failures += 1
        if field.steps == 2:
            spared.step(x, -100 * target)
        for each in field, spared:
            each.step(x, target)
        assert field.steps == spared.steps
        np.testing.assert_allclose(tw.to_numpy(field.parameters), tw.to_numpy(spared.parameters), atol=1e-5)
    assert failures > 3


@pytest.mark.gpu
def test_a_cache_past_torchs_own_limit(folder):
    edit_json(folder / "config.json", max_position_embeddings=1 << 22)
    model = tw.load(folder, device="cuda")
    expected = model.generate(TOKENS, max_tokens=5).tokens
    with budget(200 << 20, "cuda"):
        with pytest.raises(tw.OutOfMemoryError, match="cuda:0 is out of memory: a prompt of 1,000,000 tokens"):
            model.generate([5] * 1_000_000)
        assert model.generate(TOKENS, max_tokens=5).tokens == expected


@pytest.mark.gpu
def test_a_capture_that_runs_out_of_memory_leaves_cuda_usable():
    x, sizes = tw.asarray([1.0], device="cuda"), iter([1, 1 << 40])
    with pytest.raises(torch.OutOfMemoryError):
        tw.record(lambda x: (tw.add(x, x), x.new_empty(next(sizes))), x)
    assert not torch.cuda.is_current_stream_capturing() and torch.cuda.current_stream() == torch.cuda.default_stream()
    assert tw.record(tw.add, x, x)().tolist() == [2]


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (RuntimeError("CUDA error: out of memory\nSearch for `cudaErrorMemoryAllocation'"), True),
        (RuntimeError("Triton Error [CUDA]: out of memory"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), True),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
        (ValueError("error: out of memory"), False),
    ],
)
def test_each_library_has_its_own_words(error, expected):
    assert is_out_of_memory(error) == expected


def test_a_handler_of_torchs_own_error_still_catches_it():
    cpu = get_device("cpu")
    with (
        pytest.raises(torch.OutOfMemoryError, match="a job") as caught,
        MemoryGuard(cpu, "a job"),
        MemoryGuard(cpu, ""),
    ):
        raise torch.OutOfMemoryError("CUDA out of memory")
    assert isinstance(caught.value, tw.OutOfMemoryError)
    assert type(copy.copy(caught.value)) is tw.OutOfMemoryError
