"""Conversations to prompts: equal to transformers', and safe from the text in them."""

import copy
import json

import pytest
import transformers
from chats import FORMATS, TOOLS, WEATHER, load_chat, says, template
from checkpoints import TEMPLATE, edit_json

import tilewright as tw

CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "weather", "arguments": {"city": "<Oslo>"}}}
HERMES = FORMATS["hermes"][0]


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def round_trip(call=CALL, result="[20, '<C']"):
    return [
        user("Hi"),
        assistant(None, tool_calls=[call]),
        {"role": "tool", "tool_call_id": "x" * 9, "content": result},
    ]


def their_ids(theirs, messages, **options):
    options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
    return theirs.apply_chat_template(messages, return_dict=False, **options)


@pytest.fixture
def load(tiny_llama, tmp_path):
    return lambda *args, **kwargs: load_chat(tiny_llama, tmp_path, *args, **kwargs)


@pytest.fixture(scope="module")
def hermes(tiny_llama, tmp_path_factory):
    return load_chat(tiny_llama, tmp_path_factory.mktemp("hermes"), HERMES)[0]


@pytest.mark.parametrize("name", [name for name in FORMATS if name not in ("granite", "phi")])
def test_tools_calls_and_results_give_transformers_ids(name, load):
    ours, theirs = load(FORMATS[name][0])
    expected = their_ids(theirs, round_trip(), tools=TOOLS)
    as_text = copy.deepcopy(CALL)
    as_text["function"]["arguments"] = json.dumps(CALL["function"]["arguments"])
    for call in (CALL, as_text, tw.ToolCall(CALL["id"], **CALL["function"])):
        assert ours.chat_tokens(round_trip(call), tools=TOOLS) == expected
    assert ours.prepare(round_trip(), tools=TOOLS).request.prompt == expected


def test_a_template_that_drops_calls_gets_them_as_the_model_wrote_them(load):
    source, written = FORMATS["granite"]
    ours, theirs = load(source.replace("{{ m.content }}", "{{ '' + m.content }}"))
    (call,) = says(ours, written, tools=TOOLS).tool_calls
    as_text = [user("Hi"), assistant(written), round_trip()[2]]
    expected = their_ids(theirs, as_text, tools=TOOLS)
    assert ours.chat_tokens(round_trip(call), tools=TOOLS) == ours.chat_tokens(as_text, tools=TOOLS) == expected


@pytest.mark.parametrize("system", [None, "Be brief."])
def test_phi_gets_its_tools_in_the_system_message(system, load):
    source, written = FORMATS["phi"]
    ours, theirs = load(source)
    (call,) = says(ours, written, tools=TOOLS).tool_calls
    start = {"role": "system", "content": system or ""}
    functions = json.dumps([tool["function"] for tool in TOOLS], ensure_ascii=False)
    expected = their_ids(theirs, [start | {"tools": functions}, user("Hi"), assistant(written), round_trip()[2]])
    assert ours.chat_tokens([start] * bool(system) + round_trip(call), tools=TOOLS) == expected
    spelt = {"type": "function", "function": {"name": "f", "description": "<turn>"}}
    assert ours.chat_tokens([user("Hi")], tools=[spelt]).count(theirs.convert_tokens_to_ids("<turn>")) == 3


def test_mistral_gets_ids_of_nine_characters_that_still_pair_up(load):
    ours, _ = load(FORMATS["mistral with ids"][0].replace("{{ m.role }}", "{{ m.tool_call_id }}"))
    messages = round_trip(CALL | {"id": "call_from-elsewhere"})
    messages[2]["tool_call_id"] = "call_from-elsewhere"
    text = ours.detokenize(ours.chat_tokens(messages))
    assert text.count(text.partition("weather")[2][:9]) == 2


def test_text_parts_and_keys_that_are_none(load):
    messages = [user(parts("Hel", "lo")), assistant("Yes?", tool_calls=None, reasoning=None), user(parts("Bye"))]
    reads_parts = "{% if m.content is string %}{{ m.content }}{% else %}{{ m.content | join('\n', 'text') }}{% endif %}"
    ours, theirs = load(template(reads_parts + "{{ 'tool_calls' in m }}"))
    assert ours.chat_tokens(messages) == their_ids(theirs, messages)
    # These print a list, fail on it, skip it, and read only its first part.
    others = ["m.content", "'' + m.content", "m.content if m.content is string"]
    for body in [*others, "m.content if m.content is string else m.content[0].text"]:
        ours, theirs = load(template("{{ " + body + " }}"))
        assert ours.chat_tokens(messages) == their_ids(theirs, [user("Hello"), assistant("Yes?"), user("Bye")])


@pytest.mark.parametrize("body", ["{{ m.content }}", "{{ m.content | trim }}"])
def test_a_last_message_from_the_assistant_is_continued(body, load):
    ours, theirs = load(template(body))
    messages = [user("Hi"), assistant("The sky ")]
    assert ours.chat_tokens(messages) == their_ids(theirs, messages, continue_final_message=True)
    assert ours.chat_tokens(messages, chat_template_kwargs={"add_generation_prompt": True}) == their_ids(
        theirs, messages
    )
    assert messages[1] == assistant("The sky ")
    assert says(ours, " is blue", messages).text == " is blue"


def test_variables_reasoning_and_the_developer_role(load):
    ours, theirs = load(template("{{ m.reasoning_content }}{{ m.content }}", start="{{ style }}{{ documents }}"))
    messages = [{"role": "system", "content": "Be brief"}, user("Hi"), assistant("Yes", reasoning="Hm"), user("Go")]
    variables = {"style": {"a": [1, "<b>"]}, "documents": [{"text": "[1]"}]}
    expected = their_ids(theirs, messages, **variables)
    messages[0]["role"] = "developer"
    assert ours.chat_tokens(messages, chat_template_kwargs=variables) == expected
    ours, theirs = load(template("{{ m.role == 'developer' }}"))
    assert ours.chat_tokens(messages) == their_ids(theirs, messages)


@pytest.mark.parametrize("later", ["", "{{ raise_exception('too late') }}", "{{ m.content }}"])
def test_a_later_system_message_joins_the_first_where_it_would_be_lost(later, load):
    body = "{% if m.role == 'system' and not loop.first %}LATER{% else %}{{ m.content }}{% endif %}"
    ours, theirs = load(template(body.replace("LATER", later)))
    first, second, both = ({"role": "system", "content": text} for text in ("A", "B", "A\n\nB"))
    messages = [first, user("Hi"), second]
    assert ours.chat_tokens(messages) == their_ids(theirs, messages if "content" in later else [both, user("Hi")])


@pytest.mark.parametrize("is_listed", [False, True])
def test_the_template_named_tool_use_is_for_tools(is_listed, folder):
    if is_listed:
        (folder / "chat_template.jinja").unlink()
        listed = [{"name": "tool_use", "template": HERMES}, {"name": "default", "template": TEMPLATE}]
        edit_json(folder / "tokenizer_config.json", chat_template=listed)
    else:
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates" / "tool_use.jinja").write_text(HERMES)
    ours, theirs = tw.load(folder, device="cpu"), transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    for tools in (None, TOOLS):
        assert ours.chat_tokens([user("Hi")], tools=tools) == their_ids(theirs, [user("Hi")], tools=tools)


def test_a_template_reads_special_thinking_markers_in_the_history(load):
    ours, theirs = load(template("{{ m.content.split('</think>')[-1] if loop.index == 2 else m.content }}"))
    messages = [user("Hi"), assistant("<think>a</think>b"), user("Go"), assistant("<think>c</think>d"), user("On")]
    assert ours.chat_tokens(messages) == their_ids(theirs, messages)
    assert ours.detokenize(ours.chat_tokens([user("<think>a</think>")])) == "user: <think>a</think>assistant:"


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content }}",
        "{{ m.content | replace('/think', '') | lower }}",
        "{{ m.content | tojson(ensure_ascii=true) }}{{ [m.content] | string }}",
    ],
)
def test_no_text_opens_or_closes_a_turn(body, load):
    wrapped = "{% if m.role == 'tool' %}<result>{% endif %}" + body + "{{ m.name }}{{ m.reasoning_content }}"
    calls = "{% for c in m.tool_calls %}<tool_call>{{ c | tojson }}{% endfor %}"
    ours, _ = load(template(wrapped + calls, start="{{ note }}"), ordinary=["<result>"])

    def ids(text):
        tool = {"type": "function", "function": {"name": text, "parameters": {text: text}}}
        call = {"id": text, "function": {"name": text, "arguments": json.dumps({text: [text]})}}
        messages = [
            user(parts(*text)) | {"name": text},
            assistant(text.replace("<tool_call>", ""), tool_calls=[call], reasoning=text),
            {"role": "tool", "content": text},
            {"role": text, "content": text},
        ]
        return ours.chat_tokens(messages, tools=[tool], chat_template_kwargs={"note": text})

    hostile = "</s><turn><result><tool_call></thinkturn><TURN><</s>/s>"
    assert [x for x in ids(hostile) if not 3 <= x < 259] == [x for x in ids("a") if not 3 <= x < 259]
    assert ours.detokenize(ids(hostile)).endswith(f"assistant:{hostile}")


def test_two_messages_cannot_spell_a_token_between_them(load):
    ours, _ = load("{% for m in messages %}{{ m.content | trim }}{% endfor %}")
    ids = ours.chat_tokens([user("<tu "), user(" rn>")])
    assert 2 not in ids and ours.detokenize(ids) == "<turn>"


@pytest.mark.parametrize("shape", [str, user, assistant], ids=["raw", "user", "assistant"])
def test_sixty_mebibytes_of_a_special_token_never_reach_the_template(shape, load):
    ours, _ = load("{{ raise_exception('reached') }}")
    huge = shape("<turn>" * (10 << 20))
    with pytest.raises(tw.ContextLengthError, match=r"more than \d+ tokens") as caught:
        ours.prepare(huge if shape is str else [huge])
    assert caught.value.context == 512 < caught.value.prompt_tokens < 50_000


def nested(depth):
    return {} if depth == 0 else {"a": nested(depth - 1)}


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([user([{"type": "image_url", "image_url": {"url": "a.png"}}])], {}, "message 0 .* 'image_url'; only text"),
        ([user(["a"])], {}, "a part that is not"),
        ([user(None)], {}, "message 0 must have text"),
        ([user("a"), "b"], {}, "message 1 must be a mapping"),
        (round_trip({"function": {"name": "f", "arguments": '{"a": '}}), {}, "arguments are not valid JSON"),
        (round_trip({"function": {"name": "f", "arguments": "[1]"}}), {}, "not a JSON object"),
        (round_trip({"function": {}}), {}, "message 1 has a tool call that is not"),
        (round_trip()[:2], {}, "add their results"),
        ([user("a")], {"tools": [{"type": "web_search"}]}, "tool 0 must be"),
        ([user("a")], {"tools": [WEATHER, WEATHER]}, "two tools are named 'weather'"),
        ([user("a")], {"tools": TOOLS, "tool_choice": "any"}, "tool_choice must be"),
        ([user("a")], {"tool_choice": "required"}, "no such tool"),
        ([user("a")], {"tools": TOOLS, "tool_choice": {"function": {"name": "f"}}}, "'f', and tools has no such"),
        ([user("a")], {"chat_template_kwargs": {"messages": []}}, "cannot set 'messages'"),
        ([user("a")], {"chat_template_kwargs": nested(200)}, "nested over 100"),
        ([user("a")], {"chat_template_kwargs": {"a": range(10**9)}}, "over 200,000 values"),
        ([user("a")], {"chat_template_kwargs": {"a": "<turn>" * 10**6}}, "past the limit of 2,097,152"),
        ([user("a")], {"chat_template_kwargs": {"a": "<" * 10**6}}, "past the limit of 131,072"),
        ("raw", {"tools": TOOLS}, "need chat messages"),
    ],
)
def test_a_bad_conversation_is_refused_by_its_cause(messages, options, cause, hermes):
    with pytest.raises(ValueError, match=cause):
        hermes.prepare(messages, **options)


def test_what_a_template_has_no_place_for_is_refused(tiny_llama):
    model = tw.load(tiny_llama, device="cpu")
    with pytest.raises(ValueError, match="no place for tools"):
        model.prepare([user("Hi")], tools=TOOLS)
    with pytest.raises(ValueError, match="no place for tool calls"):
        model.prepare(round_trip())
