"""A short template with the habits of gpt-oss's: one call a message, and no text beside a call's reasoning."""

from chats import load_chat

ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"
CALL = '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}'

_TOKENS = [f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "call", "return")]
_TEMPLATE = (
    "Reasoning: {{ reasoning_effort or 'medium' }}{% set last = namespace() %}"
    "{% for tool in tools or () %}{{ tool.function.name + tool.function.description }}{% endfor %}"
    "{% for m in messages %}"
    "{% if m.tool_calls and m.thinking and m.content %}{{ raise_exception('one or the other') }}{% endif %}"
    f"{{% if m.thinking %}}<|start|>assistant{ANALYSIS}{{{{ m.thinking }}}}<|end|>{{% endif %}}"
    "{% if m.tool_calls %}{% set call = m.tool_calls[0].function %}{% set last.name = call.name %}"
    "<|start|>assistant to=functions.{{ call.name }}<|message|>{{ call.arguments | tojson }}<|call|>"
    "{% else %}<|start|>{{ last.name if m.role == 'tool' else m.role }}"
    "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)


def load_harmony(tiny_llama, folder):
    return load_chat(tiny_llama, folder, _TEMPLATE, _TOKENS)[0]
