"""Small chat templates in each family's style, and replies that a test dictates."""

import shutil

import tokenizers
import transformers

import tilewright as tw

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Today's weather <in> a [city]",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Oslo", "Köln"]}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}
TOOLS = [WEATHER, CLOCK]

_TEMPLATE = (
    "{{ bos_token }}{% if tools %}<turn>tools: {{ tools | tojson }}HINT{{ eos_token }}{% endif %}"
    "{% for m in messages %}<turn>{{ m.role }}: BODY{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant:START{% endif %}"
)
_CALLS = "{{ m.content }}{% for c in m.tool_calls %}CALL{% endfor %}"
_CHECK_ID = "{% if c.id | length != 9 %}{{ raise_exception('an id has 9 characters') }}{% endif %}"
_NAME, _ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"


def template(body="{{ m.content }}", call=None, hint="", start=""):
    body = body if call is None else body.replace("{{ m.content }}", _CALLS.replace("CALL", call))
    return _TEMPLATE.replace("BODY", body).replace("HINT", hint).replace("START", start)


# Each format's template, and a call of `weather` for Oslo as its models write it.
FORMATS = {
    "hermes": (
        template(call="<tool_call>\n{{ c.function | tojson }}\n</tool_call>"),
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>',
    ),
    "granite": (
        template(hint="Call with <|tool_call|>."),
        '<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}}]',
    ),
    "phi": (
        template(body="{{ m.content }}{% if 'tools' in m %}<|tool|>{{ m['tools'] }}<|/tool|>{% endif %}").replace(
            "{% if tools %}", "{% if false %}"
        ),
        '<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}}]<|/tool_call|>',
    ),
    "llama": (
        template(hint="ipython", call=f'{{"name": "{_NAME}", "parameters": {_ARGUMENTS}}}'),
        '<|python_tag|>{"name": "weather", "parameters": {"city": "Oslo"}}',
    ),
    "mistral list": (
        template(call=_CHECK_ID + "[TOOL_CALLS][{{ c.function | tojson }}]"),
        '[TOOL_CALLS] [{"name": "weather", "arguments": {"city": "Oslo"}, "id": "a1b2c3d4e"}]',
    ),
    "mistral named": (
        template(call=f"{_CHECK_ID}[TOOL_CALLS]{_NAME}[ARGS]{_ARGUMENTS}"),
        '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}',
    ),
    "mistral with ids": (
        template(call=f"{_CHECK_ID}[TOOL_CALLS]{_NAME}[CALL_ID]{{{{ c.id }}}}[ARGS]{_ARGUMENTS}"),
        '[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "Oslo"}',
    ),
}
MARKERS = [
    "<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call|>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]",
    "[CALL_ID]", "<|/tool_call|>",
]  # fmt: skip


def load_chat(tiny_llama, folder, source, special=MARKERS, ordinary=()):
    """Our model, and transformers' tokenizer."""
    shutil.copytree(tiny_llama, folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(source, encoding="utf-8")
    core = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    core.add_special_tokens(list(special))
    core.add_tokens(list(ordinary))
    core.save(str(folder / "tokenizer.json"))
    return tw.load(folder, device="cpu"), transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def says(model, text, prompt=({"role": "user", "content": "Hi"},), **options):
    """The completion, if the model's tokens were those of `text`, one a poll, and then EOS."""
    generation, deltas = model.prepare(prompt, **options), []
    for token in [*model.tokenize(text)[1:], 1]:
        if not generation.completion:
            generation.request.tokens.append(token)
            deltas.append(generation.poll())
    done = generation.completion
    assert "".join(delta.text for delta in deltas) == done.text
    assert "".join(delta.reasoning for delta in deltas) == done.reasoning
    assert [call for delta in deltas for call in delta.tool_calls] == done.tool_calls
    return done


def accepts(model, text, prompt=({"role": "user", "content": "Hi"},), **options):
    """Whether the constraint lets the model say `text`, and then end."""
    constraint = model.prepare(prompt, **options).request.constraint
    for token in [*model.tokenize(text)[1:], 1]:
        if (mask := constraint.allowed()) is not None and not mask[token // 32] >> token % 32 & 1:
            return False
        constraint.advance(token)
    return True
