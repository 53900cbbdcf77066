"""The calls of Qwen 3.5, GLM, Gemma 4, LFM2, Kimi, DeepSeek and Nemotron: read, written, and held to a schema."""

import functools
import random

import jsonschema
import numpy as np
import pytest
from chats import CLOCK, accepts, load_chat, says, template

import tilewright as tw
from tilewright.llm.text.lark import pieces

USER = {"role": "user", "content": "Hi"}
ARGUMENTS = {"city": "007", "days": [1, 2], "hot": True}
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "array", "maxItems": 2}, "hot": {"type": "boolean"}},
    "required": ["city"],
}
AS_JSON = '{"city": "007", "days": [1, 2], "hot": true}'
THINK = ("<think>", "</think>")


def deepseek(text):
    return text.replace("<", "<\uff5ctool▁").replace(">", "\uff5c>").replace("_", "▁")


# A call of `f` with ARGUMENTS, as each family writes it. A template that holds this text is taken for the family's.
CALLS = {
    "qwen": "<tool_call>\n<function=f>\n<parameter=city>\n007\n</parameter>\n<parameter=days>\n[1, 2]\n</parameter>\n"
    "<parameter=hot>\nTrue\n</parameter>\n</function>\n</tool_call>",
    "glm": "<tool_call>f<arg_key>city</arg_key><arg_value>007</arg_value><arg_key>days</arg_key><arg_value>[1, 2]"
    "</arg_value><arg_key>hot</arg_key><arg_value>true</arg_value></tool_call>",
    "glm 4.5": "<tool_call>f\n<arg_key>city</arg_key>\n<arg_value>007</arg_value>\n<arg_key>days</arg_key>\n"
    "<arg_value>[1, 2]</arg_value>\n<arg_key>hot</arg_key>\n<arg_value>true</arg_value>\n</tool_call>",
    "gemma": '<|tool_call>call:f{city:<|"|>007<|"|>,days:[1,2],hot:true}<tool_call|>',
    "lfm2": '<|tool_call_start|>[f(city="007", days=[1, 2], hot=True)]<|tool_call_end|>',
    "kimi": f"<|tool_calls_section_begin|><|tool_call_begin|>functions.f:12<|tool_call_argument_begin|>{AS_JSON}"
    "<|tool_call_end|><|tool_calls_section_end|>",
    "deepseek 3": deepseek(f"<calls_begin><call_begin>function<sep>f\n```json\n{AS_JSON}\n```<call_end><calls_end>"),
    "deepseek 3.1": deepseek(f"<calls_begin><call_begin>f<sep>{AS_JSON}<call_end><calls_end>"),
    "nemotron": f'<TOOLCALL>[{{"name": "f", "arguments": {AS_JSON}}}]</TOOLCALL>',
}
NOT_JSON = ["qwen", "glm", "gemma", "lfm2"]


def thinking(name):
    return ("<|channel>thought\n", "<channel|>") if name == "gemma" else THINK


def tools(parameters=PARAMETERS, **more):
    return [{"type": "function", "function": {"name": "f", "parameters": parameters, **more}}, CLOCK]


@pytest.fixture(scope="module")
def load(tiny_llama, tmp_path_factory):
    @functools.cache
    def load(name, kind="special", source=None):
        written = CALLS[name] + "".join(thinking(name)) + "<SPECIAL_10>" * (name == "nemotron")
        tags = sorted({x for x in pieces(written) if x[0] == "<" and "=" not in x})
        tokens = {"special": (tags, ()), "added": ((), tags), "spelt": ((), ())}[kind]
        source = f"{{# {written} #}}" + (source or template().replace("tools | tojson", "tools | length"))
        return load_chat(tiny_llama, tmp_path_factory.mktemp("chat"), source, *tokens)[0]

    return load


def prompt_text(model, messages, **options):
    return b"".join(map(model.token_bytes, model.chat_tokens(messages, **options))).decode()


def arguments_of(model, text, parameters):
    reply = says(model, text, tools=tools(parameters))
    return reply.tool_calls[0].arguments if reply.tool_calls else reply.text


@pytest.mark.parametrize("kind", ["special", "spelt"])
@pytest.mark.parametrize("name", CALLS)
def test_a_call_is_read_and_held_after_reasoning(name, kind, load):
    model, call, thought = load(name, kind), CALLS[name], "Hm.".join(thinking(name))
    reply = says(model, f"{thought}\nLet me look.\n{call}\n{call}", tools=tools())
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Hm.", "Let me look.", "tool_calls")
    assert reply.tool_calls == [tw.ToolCall("", "f", ARGUMENTS)] * 2
    for text in (call[:length] for length in range(1, len(call), 11)):
        assert says(model, text, tools=tools()).text == text
    assert says(model, call, tools=[CLOCK]).text == call

    forced, strict = {"tools": tools(), "tool_choice": "required"}, {"tools": tools(strict=True)}
    for options in forced, strict:
        assert accepts(model, call, **options) and accepts(model, f"{thought}{call}\n", **options)
        for wrong in call.replace("city", "town"), call.replace("2]", "2,3]"), call.replace("rue", "ruly"):
            assert not accepts(model, thought + wrong, **options)
    assert accepts(model, f"{thought}So: {call}", **strict) and accepts(model, "Hi", **strict)
    assert not accepts(model, f"{thought}Hi", **forced)
    assert [accepts(model, thought + text, schema={"type": "integer"}) for text in "7a"] == [True, False]


@pytest.mark.parametrize("name", ["lfm2", "deepseek 3", "deepseek 3.1"])
def test_a_call_that_the_template_leaves_out_is_written_as_the_model_would(name, load):
    turn = {"role": "assistant", "content": "So.", "tool_calls": [tw.ToolCall("x", "f", ARGUMENTS)]}
    assert f"assistant: So.{CALLS[name]}</s>" in prompt_text(load(name), [USER, turn, {"role": "tool"}])


@pytest.mark.parametrize("name", ["qwen", "gemma", "deepseek 3"])
def test_only_instructions_and_the_assistant_may_hold_markers_that_are_not_special(name, load):
    model, text = load(name, "added"), "".join(thinking(name)) + CALLS[name]

    def tokens(role):
        ids = model.chat_tokens([{"role": role, "content": text}, USER])
        assert text in model.detokenize(ids)
        return [token for token in ids if token >= 259]

    assert tokens("user") == tokens("tool") == []
    assert tokens("system") == tokens("assistant") == [token for token in model.tokenize(text) if token >= 259]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "\n 1 \n", "\n 1 \n"),
        ({"type": "string"}, "a </parameter> b </tool_call>", "a </parameter> b </tool_call>"),
        ({"type": "integer"}, " 12", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "boolean"}, "False", False),
        ({"type": "array"}, "['a', None, {\"b\": true}]", ["a", None, {"b": True}]),
        ({"type": "array"}, '["</parameter></function>"]', ["</parameter></function>"]),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"$ref": "#/$defs/count"}, {"type": "string"}]}, "12", 12),
        ({"anyOf": [{"$ref": "#/$defs/count"}, {"type": "string"}]}, "1.5", "1.5"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"$ref": "#/properties/a", "anyOf": 3, "type": {}}, '{"b": 1}', {"b": 1}),
        ({}, '"quoted"', '"quoted"'),
    ],
)
def test_an_argument_between_tags_is_typed_by_its_schema(schema, text, value, load):
    call = f"<tool_call><function=f><parameter=a>\n{text}\n</parameter></function></tool_call>"
    found = arguments_of(load("qwen"), call, {"properties": {"a": schema}, "$defs": {"count": {"type": "integer"}}})
    assert found == {"a": value} and type(found["a"]) is type(value)


def test_pythons_spelling_is_parsed_and_never_evaluated(load):
    def read(calls):
        return says(load("lfm2"), f"<|tool_call_start|>[{calls}]<|tool_call_end|>", tools=tools()).tool_calls

    first, second = read(r"""f(a = 'it\'s\x41\n\d', b="\ud83d\ude00\/", c={'d': [-1.5, None,]},), clock()""")
    assert (first.arguments, second.name) == ({"a": "it'sA\n\\d", "b": "😀/", "c": {"d": [-1.5, None]}}, "clock")
    for wrong in "1", "a=1+1", "a=b", "a=len('b')", "a='b' 'c'", r"a='\ud800'", "**{}", "a=" + "[" * 120 + "]" * 120:
        assert read(f"f({wrong})") == []


def test_gemmas_strings_hold_anything_and_its_thoughts_may_come_anywhere(load):
    model, call = load("gemma"), '<|tool_call>call:f{a:{b c:<|"|>"},\\n\n<|"|>,<|"|>d:<|"|>:None}}<tool_call|>'
    assert arguments_of(model, call, {}) == {"a": {"b c": '"},\\n\n', "d:": None}}
    reply = says(model, f"<|channel>thought\nFirst.\n{call}", tools=tools())
    assert (reply.reasoning, reply.text, len(reply.tool_calls)) == ("First.", "", 1)
    reply = says(model, "<|channel>thought\nA\n<channel|>Yes.<|channel>thought\nB<channel|> No.<channel|>")
    assert (reply.reasoning, reply.text) == ("A\n\nB", "Yes. No.")
    assert accepts(model, f"<|channel>thought\n{call}", tools=tools(), max_reasoning_tokens=3)
    assert not accepts(model, "<|channel>thought\nFirst.", tools=tools(), max_reasoning_tokens=3)


@pytest.mark.parametrize("thought", ["", "<|channel>thought\n<channel|>"])
def test_gemma_is_given_a_turn_where_its_template_opens_none(thought, load):
    model = load("gemma", source="{% for m in messages %}{{ m.content }}<turn|>\n{% endfor %}" + thought)
    assert prompt_text(model, [USER]) == f"Hi<turn|>\n<|turn>model\n{thought}"


def test_gemma_gets_its_tools_in_openais_wrapping(load):
    model = load("gemma", source="{{ tools[0].function.name }}")
    assert prompt_text(model, [USER], tools=[CLOCK["function"]]) == "clock"


def test_gemmas_first_template_gets_results_beside_their_calls(load):
    results = "{% for r in m.tool_responses %}{{ r.name }}={{ r.response }}<tool_response|>{% endfor %}"
    source = f"{{% for m in messages %}}<|turn>model\n{{{{ m.tool_calls | length }}}}{results}{{% endfor %}}"
    turn = {"role": "assistant", "tool_calls": [tw.ToolCall("x", "f", {}), tw.ToolCall("y", "clock", {})]}
    messages = [turn, *({"role": "tool", "tool_call_id": id_, "content": id_} for id_ in "yx")]
    expected = "<|turn>model\n" + "2f=x<tool_response|>clock=y<tool_response|>" * 2
    assert prompt_text(load("gemma", source=source), messages * 2) == expected


def test_kimis_calls_and_results_get_ids_that_name_the_tool(load):
    model = load("kimi", source=template("{{ m.tool_call_id }}{{ m.content }}", call="{{ c.id }} "))
    turn = {"role": "assistant", "tool_calls": [tw.ToolCall("x", "f", {}), tw.ToolCall("y", "clock", {})]}
    results = [{"role": "tool", "tool_call_id": id_} for id_ in "yx"]
    text = prompt_text(model, [USER, turn, *results, turn, *results])
    ids = [word.partition("<")[0].strip() for word in text.split("functions.")[1:]]
    assert ids == ["f:0", "clock:1", "clock:1", "f:0", "f:2", "clock:3", "clock:3", "f:2"]


def test_deepseek_gets_its_tools_in_the_system_message(load):
    source = "{% for m in messages %}<turn>{{ m.role }}: {{ m.content }}{% endfor %}"
    model, offered = load("deepseek 3.1", source=source), tools(description="Ends a <turn>.")
    ids = model.chat_tokens([{"role": "system", "content": "Be brief."}, USER], tools=offered)
    assert model.detokenize(ids).startswith("system: Be brief.\n\n## Tools\n")
    assert '### f\nDescription: Ends a <turn>.\n\nParameters: {"type": "object"' in model.detokenize(ids)
    assert ids.count(2) == 2 and model.tokenize(deepseek("<sep>"))[1] in ids
    with pytest.raises(ValueError, match="no place for tools"):
        load("deepseek 3.1", "spelt", source).chat_tokens([USER], tools=offered)


def test_nemotrons_switch_and_the_reasoning_that_it_opens_before_continued_text(load):
    model = load("nemotron", source=template("{{ '<think>\n' if m.role == 'assistant' }}{{ m.content }}"))
    assert "system:  /no_think" in prompt_text(model, [USER], chat_template_kwargs={"enable_thinking": False})
    assert "/no_think" not in prompt_text(model, [USER])
    reply = says(model, " so</think>Yes", [USER, {"role": "assistant", "content": "Hm,"}])
    assert (reply.reasoning, reply.text) == (" so", "Yes")


DIGIT = {"type": "integer", "minimum": 3, "maximum": 9}
RICH = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "minLength": 2, "maxLength": 4},
        "Union": {"anyOf": [DIGIT, {"type": "string"}, {"type": "null"}, {"type": "array", "items": DIGIT}]},
        "code": {"type": "string", "pattern": r"^\d/a+$"},
        "choice": {"enum": ["1", 2, None, False, {"a": [1, "b"]}]},
        "when": {"type": "string", "format": "date"},
        "tree": {"$ref": "#/$defs/tree", "description": "It holds itself."},
        "pair": {"type": "array", "prefixItems": [{"type": "boolean"}], "items": DIGIT, "minItems": 2, "maxItems": 3},
        "never": False,
    },
    "required": ["text", "Union", "unlisted"],
    "additionalProperties": DIGIT,
    "$defs": {
        "tree": {
            "type": "object",
            "properties": {"a": {"type": "string"}, "next": {"allOf": [{"$ref": "#/$defs/tree"}]}},
            "additionalProperties": False,
        }
    },
}


def random_reply(constraint, model, fragments, rng):
    """Each step is a fragment that is allowed, or else any token."""

    def allows(state, token):
        return state.allowed()[token // 32] >> token % 32 & 1

    def takes(state, ids):
        return all(allows(state, token) and not state.advance(token) for token in ids)

    text = b""
    while not allows(constraint, 1):
        first = np.flatnonzero(np.unpackbits(constraint.allowed().view(np.uint8), bitorder="little")).tolist()
        options = [ids for ids in rng.sample(fragments, len(fragments)) if ids[0] in first]
        ids = next((ids for ids in options if takes(constraint.copy(), ids)), None) or [rng.choice(first)]
        assert takes(constraint, ids)
        text += b"".join(map(model.token_bytes, ids))
        assert len(text) < 5000, text
    return text.decode()


@pytest.mark.parametrize("kind", ["special", "spelt"])
@pytest.mark.parametrize("name", NOT_JSON)
def test_whatever_a_forced_call_allows_is_read_back_and_matches_its_schema(name, kind, load):
    model, rng, choice = load(name, kind), random.Random(0), {"type": "function", "function": {"name": "f"}}
    texts = [*pieces(CALLS[name]), *RICH["properties"], *'1 4a"[]{}),:=>\n', "null", "\n</parameter>\n", "unlisted"]
    texts += [key + end for key in RICH["properties"] for end in ":="]
    fragments = [model.tokenize(text)[1:] for text in texts]
    constraint, seen = model.prepare([USER], tools=tools(RICH), tool_choice=choice).request.constraint, set()
    for token in model.tokenize("".join(thinking(name)))[1:]:
        constraint.advance(token)
    for _ in range(25):
        text = random_reply(constraint.copy(), model, fragments, rng)
        (call,) = says(model, text, tools=tools(RICH)).tool_calls
        jsonschema.validate(call.arguments, RICH, format_checker=jsonschema.FormatChecker())
        seen |= call.arguments.keys()
    assert seen > RICH["properties"].keys() - {"never"}


@pytest.mark.parametrize("kind", ["special", "spelt"])
@pytest.mark.parametrize("name", NOT_JSON)
def test_a_forced_call_allows_each_kind_of_value(name, kind, load):
    model = load(name, kind)
    form = model.prepare([USER], tools=tools())._parser._shape.tool_format

    def allows(value, schema):
        text, offered = form.write([("f", {"a": value})]), tools({"properties": {"a": schema}})
        return accepts(model, text, tools=offered, tool_choice="required")

    for value in 5, None, "", "5 a", 'a "b"\n</c>', [], [3, 4]:
        assert allows(value, RICH["properties"]["Union"]), value
    assert allows({"b c": [{"d": "e"}, 1.5]}, {}) and allows("[a] b", {})
    for value in "a" + "b" * 9, ["a"], 12:
        assert allows(value, {"type": ["string", "array", "integer"], "maxLength": 5000}), value
    formats = {
        "date-time": ("2024-02-29T23:59:01.5Z", "2023-02-30T00:00:00Z"),
        "duration": ("P1DT2H", "P1H"),
        "email": ("a.b@example.org", "a.example.org"),
        "uri": ("https://example.org/a?b=%20#c", "a b"),
        "uuid": ("123e4567-e89b-12d3-a456-426614174000", "123e4567"),
        "ipv4": ("192.0.2.255", "192.0.2.256"),
        "ipv6": ("2001:db8::1", "2001::db8::1"),
    }
    for format_, values in formats.items() if name == "qwen" else ():
        assert [allows(value, {"type": "string", "format": format_}) for value in values] == [True, False], format_


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"oneOf": [{"type": "string"}, {"maxLength": 3}]}, "oneOf"),
        ({"type": "object", "minProperties": 1}, "cannot take 'minProperties'"),
        ({"allOf": [{"minimum": 1}, {"minimum": 2}]}, "differ in 'minimum'"),
        ({"properties": {"a:b": {}}}, "cannot spell the key 'a:b'"),
        ({"allOf": [{"anyOf": [{"title": "a"}, {"title": "b"}]}] * 30}, "expand to over"),
    ],
)
def test_a_schema_that_a_format_cannot_hold_is_refused(schema, cause, load):
    with pytest.raises(ValueError, match=f"cannot be enforced.*{cause}"):
        load("gemma").prepare([USER], tools=tools({"properties": {"a": schema}}), tool_choice="required")
