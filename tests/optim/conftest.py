import pytest
import torch

# Triton must be imported while it is still told to interpret, which `home` may undo.
import tilewright.ops.sparse_optimizer.triton.binding  # noqa: F401

_KERNELS = pytest.param("triton", marks=[pytest.mark.gpu] if torch.cuda.is_available() else [])


@pytest.fixture(params=["reference", _KERNELS])
def home(request, monkeypatch):
    """Where torch puts a table, once for each back end."""
    if request.param == "reference":
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
        return "cpu"
    return "cuda" if torch.cuda.is_available() else "cpu"
