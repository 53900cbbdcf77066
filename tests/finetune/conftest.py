import pytest


@pytest.fixture
def on_cpu(monkeypatch):
    """As a user has it. With this set, torch's CPU tensors would run Triton's interpreter."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
