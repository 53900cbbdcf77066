"""Language models: reads a checkpoint, builds it from public ops, and generates from it."""

from tilewright.llm.loading import load
from tilewright.llm.model import Model
from tilewright.llm.reply import Completion, Reply

__all__ = ["Completion", "Model", "Reply", "load"]
