"""Reasoning, tool calls and stop strings in a reply, as it streams."""

import json
import re

import pytest
from chats import FORMATS, MARKERS, TOOLS, load_chat, says, template
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tilewright.llm.text import formats
from tilewright.llm.text.reply_parser import ANALYSIS, THINKING, ReplyParser, ReplyShape

OSLO = tw.ToolCall("", "weather", {"city": "Oslo"})
HERMES, HERMES_CALL = FORMATS["hermes"]
FRAGMENTS = [*MARKERS, *(call for _, call in FORMATS.values()), *' \n{}[]",:;\\a<', "weather", '{"name": "weather"}']
HARMONY = formats.Harmony()


def fragments_of(form, thinking):
    call = form.write([("weather", {"city": "Oslo", "n": [1, {"a": None}]})])
    own = [*form.openers, *form.inner_markers, *thinking[:2], *thinking.sequels, call, call, call[:-9], call[9:]]
    return st.lists(st.sampled_from(own) | st.sampled_from(FRAGMENTS), max_size=8).map("".join)


@pytest.fixture
def load(tiny_llama, tmp_path):
    return lambda *args, **kwargs: load_chat(tiny_llama, tmp_path, *args, **kwargs)[0]


def parsed(pieces, **shape):
    parser, taken = ReplyParser(ReplyShape(**shape)), []
    for index, piece in enumerate(pieces):
        parser.feed(piece, is_last=index == len(pieces) - 1)
        taken.append(parser.take())
    texts, thoughts, calls = zip(*taken, strict=True)
    return "".join(texts), "".join(thoughts), [call for some in calls for call in some]


@settings(max_examples=400, deadline=None, derandomize=True)
@given(st.sampled_from([*formats.FORMATS, HARMONY, HARMONY]), st.data())
def test_any_split_of_a_stream_gives_the_same_result(form, data):
    thinking = {formats.Harmony: ANALYSIS, formats.Gemma4: THINKING[-1]}.get(type(form), THINKING[0])
    text = data.draw(fragments_of(form, thinking))
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=6))), len(text)]
    shape = {"thinking": thinking, "tool_format": form, "tools": {"weather": {}}}
    shape |= {"is_thinking": data.draw(st.booleans()), "is_single": data.draw(st.booleans())}
    whole = parsed([text], **shape)
    assert parsed([text[cuts[at] : cuts[at + 1]] for at in range(len(cuts) - 1)], **shape) == whole
    assert parsed([*text, ""], **shape) == whole
    if not whole[2] and not shape["is_thinking"] and not re.search(r"<think>|channel|<\|(start|end)\|>", text):
        assert whole[0] == text


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.sampled_from(formats.FORMATS), st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=4))
def test_a_call_is_read_back_whatever_its_strings_hold(form, texts):
    text, values = "".join(texts), [texts, {"n": -1.5e-7}, None, True, False]
    arguments = {"a": text, "b": values} if form.syntax else {text: values}
    shape = {"tool_format": form, "tools": {"f": {"properties": {"a": {"type": "string"}}}}}
    shape["thinking"] = ANALYSIS if isinstance(form, formats.Harmony) else None
    assert parsed([*form.write([("f", arguments)]), ""], **shape) == ("", "", [tw.ToolCall("", "f", arguments)])


@pytest.mark.parametrize("special", [MARKERS, ()], ids=["special", "spelt"])
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_from_its_template(name, special, load):
    source, call = FORMATS[name]
    model = load(source, special)
    reply = says(model, f"Let me look.\n{call}\n{call}\n", tools=TOOLS)
    assert (reply.text, reply.tool_calls, reply.finish_reason) == ("Let me look.", [OSLO, OSLO], "tool_calls")
    first, second = (call.id for call in reply.tool_calls)
    assert first != second and re.fullmatch("[A-Za-z0-9]{9}" if "mistral" in name else r"call_\w+", first)
    assert says(model, f"{call}\n{call} more", tools=TOOLS, parallel_tool_calls=False).tool_calls == [OSLO]

    damaged = [call.replace("weather", "other"), call.replace('"Oslo"', "NaN"), call.replace('"Oslo"', r'"\ud800"')]
    for text in [*damaged, *(call[:length] for length in range(1, len(call), 7))]:
        reply = says(model, f" {text}", tools=TOOLS)
        assert (reply.text, reply.tool_calls, reply.finish_reason) == (f" {text}", [], "stop")
    for options in ({}, {"tools": TOOLS, "tool_choice": "none"}):
        assert says(model, call, **options).text == call


@pytest.mark.parametrize("tools", [None, TOOLS])
def test_granites_reasoning(tools, load):
    model = load(template(hint="<|tool_call|>, <think></think> and <response></response>"), special=())
    for answer, text in [
        ("<response>Five.</response>", "Five."),
        ("\n<response>Use </response> here.</response>", "Use </response> here."),
        ("<response>Cut", "Cut"),
        ("No tags</response>", "No tags</response>"),
    ]:
        reply = says(model, f"<think>Add.</think>{answer}", tools=tools)
        assert (reply.reasoning, reply.text) == ("Add.", text)
    assert says(model, "<response>XML</response>", tools=tools).text == "<response>XML</response>"

    model = load(template(hint="<|tool_call|>, 'Here is my thought process:' and 'Here is my response:'"), special=())
    reply = says(model, "Here is my thought process:\nAdd.\n\nHere is my response:\nFive.", tools=tools)
    assert (reply.reasoning, reply.text) == ("Add.", "Five.")


def test_calls_with_no_marker_and_answers_that_only_look_like_them(load):
    llama = load(FORMATS["llama"][0])
    bare = json.dumps({"type": "function", "name": "weather", "parameters": '{"city": "Oslo"}'})
    assert says(llama, f"{bare}; {bare}", tools=TOOLS).tool_calls == [OSLO, OSLO]
    for text in (
        '{"name": "Ada"}',
        '{"name": "weather", "city": "Oslo"}',
        f"As in {bare}",
        "[1] and {so} on",
        "[" * 400,
    ):
        assert says(llama, text, tools=TOOLS).text == text


def test_text_and_calls_are_given_out_before_the_reply_ends():
    parser = ReplyParser(ReplyShape(THINKING[0], tool_format=formats.Hermes(), tools={"weather": {}}))
    steps = {"<think>\nHm</": ("", "Hm", []), "think>\n\nSo <tool": ("So", "", []), HERMES_CALL[5:]: ("", "", [OSLO])}
    for piece, expected in (steps | {"<tool_call> is a tag": (" <tool_call> is a tag", "", [])}).items():
        parser.feed(piece)
        assert parser.take() == expected


@pytest.mark.parametrize("special", [MARKERS, ()], ids=["special", "spelt"])
def test_reasoning(special, load):
    start = "{{ {'on': '<think>\n', 'off': '<think></think>\n'}[mode] }}"
    model = load(HERMES.replace("assistant:", f"assistant:{start}"), special)

    def split(text, mode=None, *prompt):
        reply = says(model, text, *prompt, chat_template_kwargs={"mode": mode}, tools=TOOLS)
        return reply.reasoning, reply.text

    assert split("\n<think>\nHm, so\n</think>\n\nYes") == split("Hm, so\n</think>\n\nYes", "on") == ("Hm, so", "Yes")
    assert split(f"<think>{HERMES_CALL} </thi") == (f"{HERMES_CALL} </thi", "")
    assert split("Write <think>a</think>") == ("", "Write <think>a</think>")
    assert split("<think>a", "off") == ("", "<think>a")
    question = {"role": "user", "content": "<think>"}
    assert split("Yes", None, [question]) == ("", "Yes")
    assert split(" so</think> Yes", None, [question, {"role": "assistant", "content": "<think>Hm,"}]) == (" so", "Yes")


def test_raw_text_is_not_parsed(load):
    assert says(load(template(start="<think>"), ()), "<think>a</think> b", "raw").text == "<think>a</think> b"


def test_a_call_in_an_unknown_format_keeps_its_special_tokens(load):
    model = load(template(), ["<call>"])
    assert says(model, "<call>weather()", tools=TOOLS).text == "<call>weather()"
    with pytest.raises(ValueError, match="not a known one"):
        model.prepare([{"role": "user", "content": "Hi"}], tools=TOOLS, tool_choice="required")


@pytest.mark.parametrize(
    ("stop", "said", "text", "found"),
    [
        ("<|im_start|>user", "Ok<|im_start|>user:abc", "Ok", "<|im_start|>user"),
        ("<|im_start|>user", "Ok<|im_start|>us<|im_start|>", "Okus", None),
        ("k<|im_start|>", "Ok<|im_start|>user", "O", "k<|im_start|>"),
        ("<|im_start|>", "Ok<|im_start|>user", "Ok", "<|im_start|>"),
        (["im", "ku"], "Ok<|im_start|>user", "O", "ku"),
    ],
)
def test_a_stop_string_sees_the_special_tokens_that_it_names(stop, said, text, found, load):
    model = load(template(), ["<|im_start|>"])
    for prompt in ("raw", [{"role": "user", "content": "Hi"}]):
        reply = says(model, said, prompt, stop=stop)
        assert (reply.text, reply.stop_string, reply.finish_reason) == (text, found, "stop")
