"""The HTTP server of `tilewright serve`: OpenAI's and Anthropic's protocols, over one model's engine."""

from tilewright.server.access import Settings
from tilewright.server.serving import Server, warm_up

__all__ = ["Server", "Settings", "warm_up"]
