"""Language models: reads a checkpoint, builds it from public ops, and generates from it."""

from tilewright.llm.engine.output import Completion, Reply
from tilewright.llm.loading.loader import load
from tilewright.llm.model import Model

__all__ = ["Completion", "Model", "Reply", "load"]
