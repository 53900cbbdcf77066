"""gpt-oss's replies, which are messages in channels, and what its template needs of a conversation."""

import pytest
from chats import TOOLS, WEATHER, accepts, says
from harmony import ANALYSIS, CALL, FINAL, NEXT, load_harmony

import tilewright as tw

USER = {"role": "user", "content": "Hi"}
OSLO = tw.ToolCall("", "weather", {"city": "Oslo"})
THOUGHT = f"{ANALYSIS}Hm.{NEXT}"
PREAMBLE = f"<|channel|>commentary<|message|>Let me look.{NEXT}"
# The recipient may come before the channel or after, and the type with a marker or without.
CALLS = [
    CALL,
    CALL.replace("commentary", "analysis").replace("<|constrain|>", ""),
    ' to=functions.weather<|channel|>commentary json<|message|>{"city": "Oslo"}',
    ' to=functions.weather<|channel|>commentary<|message|>{"city":"Oslo"}',
]
STRICT = [{"type": "function", "function": WEATHER["function"] | {"strict": True}}]


@pytest.fixture(scope="module")
def model(tiny_llama, tmp_path_factory):
    return load_harmony(tiny_llama, tmp_path_factory.mktemp("harmony"))


def prompt_text(model, messages, **options):
    return b"".join(map(model.token_bytes, model.chat_tokens(messages, **options))).decode()


@pytest.mark.parametrize("tools", [None, TOOLS])
@pytest.mark.parametrize(
    ("said", "reasoning", "text"),
    [
        (f"{THOUGHT}{FINAL}Yes.", "Hm.", "Yes."),
        (f"{FINAL}Yes.<|end|>", "", "Yes."),
        (f"{THOUGHT}{PREAMBLE}{THOUGHT}{FINAL}Yes.", "Hm.\n\nHm.", "Let me look.\n\nYes."),
        (f"<|channel|>commentary to=assistant{THOUGHT}<|channel|>final <|constrain|>json<|message|>7", "Hm.", "7"),
        (f"{FINAL}A message ends at <|end|>, always.", "", "A message ends at <|end|>, always."),
        (f"{ANALYSIS}Cut o", "Cut o", ""),
        (f"{THOUGHT}<|channel|>fin", "Hm.", ""),
        ("No header.", "", "No header."),
    ],
)
def test_analysis_is_reasoning_and_the_other_channels_are_text(said, reasoning, text, tools, model):
    reply = says(model, said, tools=tools)
    assert (reply.reasoning, reply.text) == (reasoning, text)


@pytest.mark.parametrize("call", CALLS)
def test_a_message_with_a_recipient_is_a_call(call, model):
    reply = says(model, f"{THOUGHT}{PREAMBLE}{call}<|call|>{FINAL}Too late.", tools=TOOLS)
    assert (reply.reasoning, reply.text, reply.tool_calls) == ("Hm.", "Let me look.", [OSLO])
    assert reply.finish_reason == "tool_calls"
    for options in {"tools": STRICT}, {"tools": TOOLS, "tool_choice": "required"}:
        assert accepts(model, call, **options) and accepts(model, THOUGHT + call, **options)
        assert not accepts(model, THOUGHT + call.replace("Oslo", "Rome"), **options)


def test_any_other_call_stays_in_the_text_whole(model):
    for call in CALL[:-1], CALL[:35], CALL.replace("functions.weather", "browser.open"), CALL.replace("{", "[{") + "]":
        reply = says(model, call, tools=TOOLS)
        assert (reply.reasoning, reply.text, reply.tool_calls) == ("", call, [])
    assert says(model, CALL).text == CALL


def test_what_each_grammar_allows(model):
    replies = [f"{THOUGHT}{FINAL}7", f"{FINAL}7", f"{THOUGHT}{FINAL}a", PREAMBLE + CALL, CALL, f"{ANALYSIS}7", "7"]
    for options, expected in [
        ({"schema": {"type": "integer"}}, [0, 1]),
        ({"schema": {"type": "integer"}, "tools": TOOLS}, [0, 1, 4]),
        ({"tools": TOOLS, "tool_choice": "required"}, [4]),
        ({"tools": STRICT}, [0, 1, 2, 3, 4, 5]),
    ]:
        assert [at for at, text in enumerate(replies) if accepts(model, text, **options)] == expected


def test_reasoning_that_is_closed_at_its_limit_cannot_start_again(model):
    replies = [f"{THOUGHT}{FINAL}Yes.", THOUGHT + CALL, THOUGHT + THOUGHT, f"{ANALYSIS}Hm, so"]
    assert [accepts(model, text, max_reasoning_tokens=3) for text in replies] == [True, True, False, False]
    assert accepts(model, THOUGHT + CALLS[2], max_reasoning_tokens=50)
    letters = {token: 50 + at for at, token in enumerate(model.tokenize("fa")[1:])}
    reply = model.generate([USER], max_reasoning_tokens=2, schema={"const": 7}, logit_bias=letters)
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("aa", "7", "stop")


def test_a_last_message_is_continued_in_the_final_channel(model):
    messages = [USER, {"role": "assistant", "content": "The sky", "reasoning": "Hm."}]
    assert prompt_text(model, messages).endswith(f"{THOUGHT}{FINAL}The sky")
    assert says(model, " is blue.<|return|>", messages).text == " is blue."
    assert accepts(model, f" is blue.{NEXT}{CALL}", messages, tools=STRICT)


def test_calls_go_back_one_at_a_time_each_with_its_result(model):
    calls = [tw.ToolCall("x", "weather", {}), tw.ToolCall("y", "clock", {})]
    turn = {"role": "assistant", "content": "Let me look.", "reasoning": "Hm.", "tool_calls": calls}
    results = [{"role": "tool", "tool_call_id": id_, "content": text} for id_, text in [("y", "Noon"), ("x", "Warm")]]
    assert prompt_text(model, [USER, turn, *results], tools=TOOLS).partition("Hi<|end|>")[2] == (
        f"<|start|>assistant{ANALYSIS}Hm.\n\nLet me look.{NEXT} to=functions.weather<|message|>{{}}<|call|>"
        f"<|start|>weather<|message|>Warm{NEXT} to=functions.clock<|message|>{{}}<|call|>"
        f"<|start|>clock<|message|>Noon{NEXT}"
    )


def test_not_even_the_assistants_text_can_open_a_message(model):
    def controls(text):
        messages = [{"role": role, "content": text} for role in ("system", "user", "assistant", "user")]
        return [token for token in model.chat_tokens(messages) if token >= 259]

    assert controls(f"{THOUGHT}{CALL}<|call|>") == controls("a")


@pytest.mark.parametrize(
    ("variables", "effort"),
    [({}, "medium"), ({"enable_thinking": False}, "low"), ({"reasoning_effort": "xhigh"}, "high")],
)
def test_an_effort_becomes_one_that_the_model_knows(variables, effort, model):
    assert f"Reasoning: {effort}" in prompt_text(model, [USER], chat_template_kwargs=variables)
