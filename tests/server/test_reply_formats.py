"""gpt-oss's and Gemma 4's reasoning and calls, through each protocol and back into the prompt."""

import json

import pytest
from chats import WEATHER, load_chat
from harmony import ANALYSIS, CALL, NEXT, load_harmony
from servers import HELLO, Puppet, serving

GEMMA_CALL = '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>'
GEMMA_TOKENS = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>", "<turn|>"]
GEMMA = (
    "Reasoning: {{ reasoning_effort }}{{ tools | length }}{% for m in messages %}"
    "{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}<channel|>{% endif %}"
    "{% for c in m.tool_calls %}"
    '<|tool_call>call:{{ c.function.name }}{city:<|"|>{{ c.function.arguments.city }}<|"|>}<tool_call|>{% endfor %}'
    "{{ '<|tool_response>' if m.role == 'tool' }}{{ m.content }}{% endfor %}"
)
# The reply, the token that ends it, and what the next prompt must hold.
TURNS = {
    "harmony": (
        f"{ANALYSIS}Ask.{NEXT}{CALL}",
        "<|call|>",
        f'{ANALYSIS}Ask.{NEXT} to=functions.weather<|message|>{{"city": "Oslo"}}<|call|>'
        "<|start|>weather<|message|>cold",
    ),
    "gemma": (
        f"<|channel>thought\nAsk.<channel|>{GEMMA_CALL}",
        "<|tool_response>",
        f"<|channel>thought\nAsk.<channel|>{GEMMA_CALL}<|tool_response>cold",
    ),
}


def by_chat(server):
    with server.openai() as client:
        options = {"model": "m", "tools": [WEATHER], "reasoning_effort": "high"}
        with client.chat.completions.stream(messages=HELLO, **options) as stream:
            message = stream.until_done().current_completion_snapshot.choices[0].message
        (call,) = message.tool_calls
        result = {"role": "tool", "tool_call_id": call.id, "content": "cold"}
        client.chat.completions.create(messages=[*HELLO, message, result], **options)
    return message.reasoning_content, call.function.name, json.loads(call.function.arguments)


def by_responses(server):
    with server.openai() as client:
        options = {
            "model": "m",
            "tools": [{"type": "function", **WEATHER["function"]}],
            "reasoning": {"effort": "high"},
        }
        thought, call = client.responses.create(input=HELLO, **options).output
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "cold"}
        client.responses.create(input=[*HELLO, thought, call, result], **options)
    return thought.content[0].text, call.name, json.loads(call.arguments)


def by_messages(server):
    tools = [{"name": "weather", "input_schema": WEATHER["function"]["parameters"]}]
    options = {"model": "m", "max_tokens": 200, "tools": tools}
    options |= {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}
    with server.anthropic() as client:
        thought, call = client.messages.create(messages=HELLO, **options).content
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "cold"}]}
        client.messages.create(messages=[*HELLO, {"role": "assistant", "content": [thought, call]}, result], **options)
    return thought.thinking, call.name, call.input


@pytest.mark.parametrize("family", TURNS)
def test_a_call_and_its_reasoning_come_out_and_go_back(family, tiny_llama, tmp_path, monkeypatch):
    said, end, history = TURNS[family]
    is_gemma = family == "gemma"
    model = load_chat(tiny_llama, tmp_path, GEMMA, GEMMA_TOKENS)[0] if is_gemma else load_harmony(tiny_llama, tmp_path)
    with serving(model) as server:
        puppet = Puppet(model, monkeypatch)
        puppet.say(said, then=model.tokenize(end)[1])
        for converse in by_chat, by_responses, by_messages:
            assert converse(server) == ("Ask.", "weather", {"city": "Oslo"})
            assert puppet.prompt.startswith("Reasoning: high") and history in puppet.prompt
