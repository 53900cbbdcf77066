"""Language models: reads a checkpoint, builds it from public ops, and generates from it."""

from tilewright.llm.loading.loader import load
from tilewright.llm.model import Model, Reply
from tilewright.llm.text.generation import Completion

__all__ = ["Completion", "Model", "Reply", "load"]
