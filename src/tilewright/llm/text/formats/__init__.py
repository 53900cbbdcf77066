"""How each family of models writes a tool call. To add one, subclass `ToolFormat` and list it in `FORMATS`."""

from tilewright.llm.text.formats.harmony import Harmony
from tilewright.llm.text.formats.json_calls import (
    DeepSeek3,
    DeepSeek31,
    Granite3,
    Hermes,
    Kimi,
    Llama3,
    MistralList,
    MistralNamed,
    MistralNamedWithId,
    Nemotron,
    Phi4,
)
from tilewright.llm.text.formats.other_calls import GLM, LFM2, FirstGemma4, Gemma4, QwenXML

# The first that a template uses is its format.
FORMATS = (
    Harmony(), FirstGemma4(), Gemma4(), QwenXML(), GLM("\n"), GLM(""), LFM2(), Kimi(), DeepSeek3(), DeepSeek31(),
    Nemotron(), MistralNamedWithId(), MistralNamed(), MistralList(), Phi4(), Granite3(), Hermes(), Llama3(),
)  # fmt: skip
