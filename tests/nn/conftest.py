import pytest

# Triton must be imported while it is still told to interpret, which `where` may undo.
import tilewright.ops.sparse_optimizer.triton.binding  # noqa: F401


@pytest.fixture(params=["reference", "triton"])
def where(request, place, monkeypatch):
    """Where torch puts a module, once for each back end."""
    if request.param == "triton":
        return place
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    return "cpu"
