import pytest
import torch


@pytest.fixture
def on_reference(monkeypatch):
    """CPU tensors run the reference, which is far quicker than Triton's interpreter."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request, on_reference):
    """The reference, and on a GPU the kernels too."""
    return request.param


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
