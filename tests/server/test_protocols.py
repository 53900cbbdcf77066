"""Each protocol, through its official client."""

import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import numpy as np
import openai
import pytest
from servers import BODIES, HELLO, serving

import tilewright as tw
from tilewright.llm.text.grammar import Grammar

# The client marks /v1/completions as deprecated, and harnesses still need it.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
either_way = pytest.mark.parametrize("is_streamed", [False, True], ids=["whole", "streamed"])

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Köln"]}}, "required": ["city"]}
CITY |= {"additionalProperties": False}
WEATHER = {"name": "weather", "parameters": CITY}
CALLS = "".join(
    f'<tool_call>{{"name": "weather", "arguments": {{"city": "{x}"}}}}</tool_call>' for x in ("Oslo", "Köln")
)
TURN = f"<think>Ask.</think>Wait.{CALLS}"
ARGUMENTS = [{"city": "Oslo"}, {"city": "Köln"}]
# What the template must be given after that turn and its results.
HISTORY = f"<turn>user:Hello</s><turn>assistant:{TURN}</s><turn>tool:cold</s><turn>tool:wet</s><turn>assistant:"


def chat(server, is_streamed, messages=HELLO, **options):
    with server.openai() as client:
        if not is_streamed:
            return client.chat.completions.create(model="m", messages=messages, **options)
        usage = {"include_usage": True}
        with client.chat.completions.stream(model="m", messages=messages, stream_options=usage, **options) as stream:
            return stream.until_done().current_completion_snapshot


def respond(server, is_streamed, **options):
    with server.openai() as client:
        if not is_streamed:
            return client.responses.create(model="m", **options)
        with client.responses.stream(model="m", **options) as stream:
            events = list(stream)
    response = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(x.delta for x in events if x.type == "response.output_text.delta") == response.output_text
    assert [x.item.id for x in events if x.type == "response.output_item.done"] == [x.id for x in response.output]
    return response


def message(server, is_streamed, messages=HELLO, max_tokens=300, **options):
    with server.anthropic() as client:
        if not is_streamed:
            return client.messages.create(model="m", messages=messages, max_tokens=max_tokens, **options)
        with client.messages.stream(model="m", messages=messages, max_tokens=max_tokens, **options) as stream:
            return stream.get_final_message()


def test_on_each_device(checkpoint, alone, device):
    expected = alone.generate("Hi", max_tokens=2).text
    with serving(tw.load(checkpoint, device=device)) as server:
        chunks = server.openai().completions.create(model="m", prompt="Hi", max_tokens=2, stream=True)
        assert "".join(chunk.choices[0].text for chunk in chunks) == expected != ""


def test_32_at_once_equal_their_solo_runs(server, alone, puppet):
    rng = np.random.default_rng(0)
    prompts = [rng.integers(3, 259, rng.integers(1, 150)).tolist() for _ in range(32)]
    options = [{"max_tokens": 4 + at % 9, "temperature": at % 3 / 2, "seed": at, "logprobs": 0} for at in range(32)]

    def ask(prompt, option):
        return list(client.completions.create(model="m", prompt=prompt, stream=True, **option))

    puppet.hold()
    with server.openai() as client, ThreadPoolExecutor(32) as threads:
        replies = threads.map(ask, prompts, options)
        while server.metric("waiting") < 32:
            pass
        puppet.release()
        for prompt, option, chunks in zip(prompts, options, replies, strict=True):
            expected, choices = alone.generate(prompt, **option), [chunk.choices[0] for chunk in chunks]
            assert "".join(choice.text for choice in choices) == expected.text
            scores = [score for choice in choices for score in choice.logprobs.token_logprobs]
            np.testing.assert_allclose(scores, [each.logprob for each in expected.logprobs], atol=1e-4)


@either_way
def test_chat_samples_with_logprobs(server, alone, is_streamed):
    options = {"max_tokens": 6, "temperature": 0.8, "top_p": 0.9, "frequency_penalty": 0.5, "logit_bias": {"70": 3}}
    reply = chat(server, is_streamed, n=2, seed=5, logprobs=True, top_logprobs=2, **options)
    expected = [alone.generate(HELLO, seed=seed, logprobs=2, **options) for seed in (5, 6)]
    assert expected[0].text != expected[1].text
    for choice, solo in zip(reply.choices, expected, strict=True):
        assert (choice.message.content, choice.finish_reason) == (solo.text, solo.finish_reason)
        assert [bytes(x.bytes) for x in choice.logprobs.content] == list(map(alone.token_bytes, solo.tokens))
        tops = [[top.logprob for top in each.top_logprobs] for each in choice.logprobs.content]
        np.testing.assert_allclose(tops, [[value for _, value in each.top] for each in solo.logprobs], atol=1e-4)
    assert (reply.model, reply.usage.prompt_tokens) == ("tiny", expected[0].prompt_tokens)
    assert reply.usage.completion_tokens == sum(len(each.tokens) for each in expected)


@either_way
@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_chat_calls_tools(server, puppet, is_streamed, key):
    puppet.say(TURN)
    tools = [{"type": "function", "function": WEATHER}]
    (choice,) = chat(server, is_streamed, extra_body={"tools": tools}).choices
    said = choice.message
    assert (said.content, getattr(said, key), choice.finish_reason) == ("Wait.", "Ask.", "tool_calls")
    assert [json.loads(call.function.arguments) for call in said.tool_calls] == ARGUMENTS

    calls = [{"id": x.id, "function": {"name": "weather", "arguments": x.function.arguments}} for x in said.tool_calls]
    turn = {"role": "assistant", "content": said.content, key: "Ask.", "tool_calls": calls, "refusal": None}
    results = [
        {"role": "tool", "tool_call_id": x["id"], "content": y} for x, y in zip(calls, ("cold", "wet"), strict=True)
    ]
    chat(server, is_streamed, [*HELLO, turn, *results], extra_body={"tools": tools}, max_tokens=1)
    assert puppet.prompt == f"<s>[weather]{HISTORY}"


@either_way
def test_responses_calls_tools(server, puppet, is_streamed):
    puppet.say(TURN)
    tools = [{"type": "web_search"}, {"type": "function", **WEATHER}, {"type": "custom", "name": "patch"}]
    extra = {"tools": tools, "store": False, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "k"}
    response = respond(server, is_streamed, input="Hello", extra_body=extra)
    thought, _, *calls = response.output
    assert (response.status, thought.content[0].text, response.output_text) == ("completed", "Ask.", "Wait.")
    assert [json.loads(call.arguments) for call in calls] == ARGUMENTS
    assert response.usage.output_tokens_details.reasoning_tokens == len("Ask.")

    said = [item.model_dump() for item in response.output]
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": text}
        for call, text in zip(calls, ("cold", [{"type": "input_text", "text": "wet"}]), strict=True)
    ]
    items = [{"role": "developer", "content": "B"}, *HELLO, *said, *results]
    response = respond(server, is_streamed, instructions="A", input=items, extra_body=extra, max_output_tokens=1)
    assert puppet.prompt == f"<s>[weather]<turn>system:A\n\nB</s>{HISTORY}"
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")


@either_way
def test_messages_calls_tools(server, puppet, is_streamed):
    puppet.say(TURN)
    system = [{"type": "text", "text": "A"}, {"type": "text", "text": "B", "cache_control": {"type": "ephemeral"}}]
    options = {"tools": [{"name": "weather", "input_schema": CITY}], "system": system}
    options["thinking"] = {"type": "enabled", "budget_tokens": 1024}
    reply = message(server, is_streamed, **options)
    thought, text, *calls = reply.content
    assert (thought.thinking, text.text, reply.stop_reason) == ("Ask.", "Wait.", "tool_use")
    assert [call.input for call in calls] == ARGUMENTS

    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": text}
        for call, text in zip(calls, ("cold", [{"type": "text", "text": "wet"}]), strict=True)
    ]
    history = [*HELLO, {"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    reply = message(server, is_streamed, history, max_tokens=1, **options)
    assert puppet.prompt == f"<s>[weather]<turn>system:A\n\nB</s>{HISTORY}"
    assert reply.stop_reason == "max_tokens" and reply.usage.cache_read_input_tokens > 0
    counted = server.anthropic().messages.count_tokens(model="m", messages=history, **options).input_tokens
    assert counted == len(puppet.requests[-1].prompt) == reply.usage.input_tokens + reply.usage.cache_read_input_tokens


def test_a_forced_call_follows_its_schema(server):
    forced = {"type": "function", "function": {"name": "weather"}}
    tools = [{"type": "function", "function": WEATHER}]
    reply = chat(server, False, tools=tools, tool_choice=forced, reasoning_effort="none")
    assert json.loads(reply.choices[0].message.tool_calls[0].function.arguments) in ARGUMENTS
    flat = {"type": "function", **WEATHER}
    options = {"tool_choice": "required", "parallel_tool_calls": False, "reasoning": {"effort": "none"}}
    (call,) = respond(server, False, input="Hello", tools=[flat], **options).output
    assert json.loads(call.arguments) in ARGUMENTS
    tools, forced = [{"name": "weather", "input_schema": CITY}], {"type": "tool", "name": "weather"}
    assert message(server, False, tools=tools, tool_choice=forced).content[0].input in ARGUMENTS


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
@pytest.mark.parametrize("is_strict", [False, True])
def test_a_strict_tool_brings_a_grammar(server, puppet, path, is_strict):
    tool = {"name": "weather", "strict": is_strict, "input_schema" if "messages" in path else "parameters": CITY}
    if "messages" not in path:
        tool = {"type": "function", **({"function": tool} if "chat" in path else tool)}
    assert server.ask(path, BODIES[path] | {"tools": [tool]}).status == 200
    assert isinstance(puppet.requests[-1].constraint, Grammar) == is_strict


def test_thinking_ends_at_its_budget(server, alone):
    opened = [*HELLO, {"role": "assistant", "content": "<think>"}]
    options = {"thinking": {"type": "enabled", "budget_tokens": 3}, "max_tokens": 13}
    reply = message(server, False, opened, extra_body={"logit_bias": {alone.tokenize("a")[1]: 100}}, **options)
    assert (reply.content[0].thinking, reply.content[1].text) == ("aaa", "aa")


def test_a_reply_follows_its_schema(server):
    named = {"name": "city", "schema": CITY}
    reply = chat(server, False, response_format={"type": "json_schema", "json_schema": named}, reasoning_effort="none")
    assert json.loads(reply.choices[0].message.content) in ARGUMENTS
    options = {"text": {"format": {"type": "json_schema", **named}}, "reasoning": {"effort": "none"}}
    assert json.loads(respond(server, False, input="Hello", **options).output_text) in ARGUMENTS
    reply = message(server, False, output_config={"format": {"type": "json_schema", "schema": CITY}})
    assert json.loads(reply.content[0].text) in ARGUMENTS


@either_way
def test_why_a_message_ends(server, puppet, is_streamed):
    puppet.say("One, two.")
    reply = message(server, is_streamed, stop_sequences=["x", ", t"])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("One", "stop_sequence", ", t")
    assert puppet.prompt.endswith("<think></think>")
    reply = message(server, is_streamed)
    assert (reply.content[0].text, reply.stop_reason, reply.usage.output_tokens) == ("One, two.", "end_turn", 9)
    room = 512 - len(puppet.requests[-1].prompt)
    reply = message(server, is_streamed, [{"role": "user", "content": "Hello" + "o" * (room - 2)}])
    assert (reply.content[0].text, reply.stop_reason) == ("On", "model_context_window_exceeded")


@either_way
def test_cached_tokens_are_reported(server, is_streamed):
    messages = [{"role": "user", "content": str(is_streamed) * 30}]
    assert chat(server, is_streamed, messages, max_tokens=1).usage.prompt_tokens_details.cached_tokens == 0
    assert chat(server, is_streamed, messages, max_tokens=1).usage.prompt_tokens_details.cached_tokens > 100
    usage = respond(server, is_streamed, input=messages, max_output_tokens=1).usage
    assert usage.input_tokens >= usage.input_tokens_details.cached_tokens > 100


@either_way
@pytest.mark.parametrize("max_tokens", [0, 1])
def test_prompts_are_scored(server, alone, puppet, is_streamed, max_tokens):
    """The one new token is an EOS, which must have a score too."""
    puppet.say("")
    prompts = [alone.tokenize("né à"), alone.tokenize("Hello there")]
    options = {"echo": True, "logprobs": 1, "max_tokens": max_tokens, "stream": is_streamed}
    reply = server.openai().completions.create(model="m", prompt=prompts, **options)
    choices = sorted((chunk.choices[0] for chunk in reply), key=lambda x: x.index) if is_streamed else reply.choices
    assert [choice.text for choice in choices] == ["né à", "Hello there"]
    assert choices[0].logprobs.text_offset[:7] == [0, 0, 1, 1, 2, 3, 3]
    assert choices[0].logprobs.tokens[:3] == ["<s>", "n", "bytes:\\xc3"]
    for prompt, choice in zip(prompts, choices, strict=True):
        following, logits = [*prompt[1:], 1][: len(prompt) - 1 + max_tokens], alone.logits(prompt)
        expected = (logits - np.log(np.exp(logits).sum(-1, keepdims=True)))[: len(following)]
        first, *scores = choice.logprobs.token_logprobs
        assert first is None and choice.logprobs.top_logprobs[0] is None
        np.testing.assert_allclose(scores, expected[range(len(following)), following], atol=1e-4)
        np.testing.assert_allclose(
            [max(x.values()) for x in choice.logprobs.top_logprobs[1:]], expected.max(-1), atol=1e-4
        )


@either_way
def test_choices_go_by_prompt_and_then_by_sample(server, alone, is_streamed):
    options = {
        "model": "m",
        "prompt": ["ab", "cde"],
        "n": 2,
        "echo": True,
        "max_tokens": 5,
        "temperature": 1,
        "seed": 3,
    }
    answer = server.ask("/v1/completions", options | {"stream": is_streamed, "stream_options": {"include_usage": True}})
    replies = answer.events if is_streamed else [answer.json]
    choices = [choice for reply in replies for choice in reply["choices"]]
    texts = ["".join(choice["text"] for choice in choices if choice["index"] == index) for index in range(4)]
    assert texts == [
        x + alone.generate(x, max_tokens=5, temperature=1, seed=y).text for x in ("ab", "cde") for y in (3, 4)
    ]
    assert replies[-1]["usage"]["prompt_tokens"] == 3 + 4


def test_the_model_is_listed(server):
    assert [each.id for each in server.openai().models.list()] == ["tiny"]
    assert [(each.id, each.max_input_tokens) for each in server.anthropic().models.list()] == [("tiny", 512)]
    assert server.openai().models.retrieve("tiny").max_model_len == 512
    with pytest.raises(openai.NotFoundError):
        server.openai().models.retrieve("other")


@either_way
def test_a_failure_reaches_the_client_and_not_the_log(server, puppet, caplog, is_streamed):
    secret = "".join(reversed("terces"))
    puppet.say("Hi", then=RuntimeError(f"a {secret}"))
    with pytest.raises(openai.APIError, match="a secret"):
        chat(server, is_streamed)
    with pytest.raises((openai.APIError, RuntimeError), match="a secret"):
        respond(server, is_streamed, input="Hello")
    with pytest.raises(anthropic.APIStatusError, match="a secret") as raised:
        message(server, is_streamed)
    assert raised.value.body["error"]["type"] == "api_error"
    assert caplog.text.count("failed with RuntimeError") == 3 and secret not in caplog.text


def test_metrics_count_requests_and_tokens(server):
    def counts():
        names = "prompt_tokens_total", "generated_tokens_total", "time_to_first_token_seconds_count"
        return np.array([*map(server.metric, names), server.metric("requests_total", status="400")])

    before, path = counts(), "/v1/completions"
    server.ask(path, BODIES[path] | {"ignore_eos": True})
    server.ask(path, {})
    assert (counts() - before).tolist() == [6, 4, 1, 1]
