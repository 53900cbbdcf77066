"""Chooses the devices under test. A missing back end fails; only a test that needs a real GPU may skip."""

import gc
import importlib
import os
import shutil

import hypothesis
import pytest
import torch

from tilewright.runtime.registry import opened_devices

HAS_CUDA = torch.cuda.is_available()
if not HAS_CUDA:
    os.environ["TRITON_INTERPRET"] = "1"
# Triton reads that setting as it is imported, and some tests unset it for a while.
importlib.import_module("triton.language")
if not HAS_CUDA:
    importlib.import_module("interpreter").speed_up()
os.environ.pop("TILEWRIGHT_DEVICE", None)
# Most users have wgpu alone. TILEWRIGHT_WEBGPU=dawn runs the suite on Dawn.
os.environ.setdefault("TILEWRIGHT_WEBGPU", "wgpu")
torch.set_num_threads(1)
# Imports and interpreted kernels make millions of small objects, and by default every 700 start a search for cycles.
gc.set_threshold(50_000)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    # In software, most examples compile a shader of their own.
    max_examples=20 if HAS_CUDA else 6,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

# On a machine with a GPU, the kernel back ends run on it, so `pytest -m gpu` selects them.
_ON_GPU = [pytest.mark.gpu] if HAS_CUDA else []
TRITON = pytest.param("cuda" if HAS_CUDA else "interpreter", marks=_ON_GPU)
WEBGPU = pytest.param("webgpu", marks=_ON_GPU)
VULKAN = pytest.param("vulkan", marks=_ON_GPU)


@pytest.fixture(params=["cpu", WEBGPU, TRITON])
def device(request):
    return request.param


@pytest.fixture(params=[WEBGPU, TRITON])
def kernel_device(request):
    return request.param


@pytest.fixture(params=[WEBGPU])
def webgpu(request):
    return request.param


@pytest.fixture(params=[VULKAN])
def vulkan(request):
    return request.param


@pytest.fixture(params=["cpu", WEBGPU, VULKAN, TRITON])
def field_device(request):
    return request.param


@pytest.fixture(params=[TRITON])
def triton_device(request):
    return request.param


@pytest.fixture
def place(triton_device):
    """Where torch puts a tensor that should run the Triton kernels."""
    return "cuda" if triton_device == "cuda" else "cpu"


def pytest_collection_modifyitems(items):
    """The longest test goes first, so that no worker is left waiting for it at the end."""
    items.sort(key=lambda item: item.path.name != "test_cross_compile.py")


def pytest_collection_finish():
    """What has been imported stays, so searches for cycles may leave it out."""
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_CUDA:
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """A folder with a model and a tokenizer, to be left as it is."""
    import checkpoints

    return checkpoints.save_tokenizer(checkpoints.save_model(tmp_path_factory.mktemp("llama")))


@pytest.fixture
def folder(tiny_llama, tmp_path):
    """A copy of it, to be changed."""
    return shutil.copytree(tiny_llama, tmp_path / "model")


@pytest.fixture(autouse=True)
def _return_gpu_memory():
    """Workers share one GPU, and a few tests take tens of gigabytes."""
    yield
    if HAS_CUDA and torch.cuda.memory_reserved() > 1 << 30:
        torch.cuda.empty_cache()
    for device in opened_devices() if HAS_CUDA else ():
        if device.info.backend in ("webgpu", "vulkan"):
            device.pool.release_idle(keep_bytes=1 << 30)
