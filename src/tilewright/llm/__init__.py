"""Language models: reads a checkpoint, builds it from public ops, and generates from it."""

from tilewright.llm.loading.loader import load
from tilewright.llm.model import Model, Reply
from tilewright.llm.text.completion import Completion, TokenLogprob, ToolCall

__all__ = ["Completion", "Model", "Reply", "TokenLogprob", "ToolCall", "load"]
