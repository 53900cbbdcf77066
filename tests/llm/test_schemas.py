"""Replies held to a JSON Schema or to a tool call. A random model breaks every rule that is not enforced."""

import json
import subprocess
import sys

import jsonschema
import pytest
from chats import CLOCK, FORMATS, MARKERS, TOOLS, WEATHER, accepts, load_chat, says, template
from checkpoints import save_model
from gguf_files import convert
from gguf_vocabularies import SIZE, save_vocabulary

import tilewright as tw
from tilewright.llm.text.formats.json_calls import MistralList

CHAT = [{"role": "user", "content": "Hi"}]
SCHEMA = {
    "type": "object",
    "properties": {
        "é </s>": {"type": "string", "maxLength": 3},
        "n": {"type": "array", "items": {"$ref": "#/$defs/digit"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["é </s>", "n"],
    "additionalProperties": False,
    "$defs": {"digit": {"type": "integer", "minimum": 3, "maximum": 9}},
}


@pytest.fixture(scope="module")
def model(tiny_llama):
    return tw.load(tiny_llama, device="cpu")


def test_replies_match_the_schema(model):
    replies = [model.generate(prompt, schema=SCHEMA, temperature=1.0, seed=1) for prompt in ("raw", CHAT)]
    for reply in replies:
        jsonschema.validate(json.loads(reply.text), SCHEMA)
        assert reply.finish_reason == "stop"
    assert model.generate_batch(["raw", CHAT], schema=SCHEMA, temperature=1.0, seed=1) == replies


@pytest.mark.parametrize("kind", ["llama-bpe", "llama-sentencepiece"])
def test_a_ggufs_vocabulary(kind, tmp_path):
    folder = save_model(tmp_path / "model", vocab_size=SIZE)
    save_vocabulary(folder, kind)
    model = tw.load(convert(folder, tmp_path / "m.gguf", pre=kind), device="cpu")
    reply = model.generate(CHAT, schema=SCHEMA, temperature=1.0, seed=0)
    jsonschema.validate(json.loads(reply.text), SCHEMA)
    assert b"".join(map(model.token_bytes, reply.tokens)).decode().strip() == reply.text.strip()


@pytest.mark.parametrize("name", FORMATS)
def test_a_forced_call_follows_its_tools_schema(name, tiny_llama, tmp_path):
    model, _ = load_chat(tiny_llama, tmp_path, FORMATS[name][0])
    choice = {"type": "function", "function": {"name": "weather"}}
    reply = model.generate(CHAT, tools=TOOLS, tool_choice=choice)
    (call,) = reply.tool_calls
    assert (reply.text, call.name, reply.finish_reason) == ("", "weather", "tool_calls")
    jsonschema.validate(call.arguments, WEATHER["function"]["parameters"])


def test_a_held_tool_whose_parameters_are_no_schema_is_refused(tiny_llama, tmp_path):
    model, _ = load_chat(tiny_llama, tmp_path, FORMATS["hermes"][0])
    tool = {"name": "weather", "parameters": {"city": {"type": "string"}}}
    for function, choice in (tool | {"strict": True}, "auto"), (tool, "required"):
        with pytest.raises(ValueError, match="'weather' would allow any JSON"):
            model.prepare(CHAT, tools=[{"type": "function", "function": function}], tool_choice=choice)


def test_what_each_choice_of_tool_allows(tiny_llama, tmp_path):
    source, call = FORMATS["hermes"]
    model, theirs = load_chat(tiny_llama, tmp_path, source)
    clock, required = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>', {"tool_choice": "required"}
    assert accepts(model, f"{call}\n{clock}", tools=TOOLS, **required)
    assert not accepts(model, f"{call}\n{clock}", tools=TOOLS, parallel_tool_calls=False, **required)
    for wrong in ("Hello", "", call.replace("Oslo", "Rome"), clock.replace("{}", '{"a": 1}')):
        assert not accepts(model, wrong, tools=TOOLS, **required)
    either = [accepts(model, text, tools=TOOLS, schema={"type": "integer"}) for text in (call, "7", "a")]
    assert either == [True, True, False]
    opener = theirs.convert_tokens_to_ids("<tool_call>")
    for choice in ("auto", "none"):
        reply = model.generate(CHAT, tools=TOOLS, tool_choice=choice, logit_bias={opener: 100}, max_tokens=1)
        assert (reply.tokens == [opener]) == (choice == "auto")


STRICT = [{"type": "function", "function": WEATHER["function"] | {"strict": True}}, CLOCK]


@pytest.mark.parametrize("special", [MARKERS, ()], ids=["special", "spelt"])
@pytest.mark.parametrize("name", FORMATS)
def test_a_strict_tool_holds_its_calls_and_leaves_text_free(name, special, tiny_llama, tmp_path):
    model, _ = load_chat(tiny_llama, tmp_path, FORMATS[name][0], special)
    call = FORMATS[name][1].replace(', "id": "a1b2c3d4e"', "")
    call = call.replace("a1b2c3d4e", MistralList().fit_id("weather"))
    for text in "", " Hi <b> [é]\n", '{"name": "Ada"}', call, f"Let me look.\n{call}":
        assert accepts(model, text, tools=STRICT), text
    for text in call.replace("Oslo", "Rome"), "So: " + call.replace("city", "town"), call[:-1]:
        assert not accepts(model, text, tools=STRICT), text
    assert says(model, call, tools=STRICT).tool_calls == [tw.ToolCall("", "weather", {"city": "Oslo"})]
    assert model.prepare(CHAT, tools=TOOLS).request.constraint is None


@pytest.mark.parametrize("name", ["granite", "llama"])
def test_a_strict_call_with_no_opener(name, tiny_llama, tmp_path):
    model, _ = load_chat(tiny_llama, tmp_path, FORMATS[name][0])
    call = FORMATS[name][1].partition("|>")[2]
    for text in call, "\n" + call.replace("{", '{"type": "function", ', 1):
        assert accepts(model, text, tools=STRICT) and says(model, text, tools=STRICT).tool_calls
        assert not accepts(model, text.replace("Oslo", "Rome"), tools=STRICT)
    answer = call.replace("Oslo", "Rome")
    assert says(model, answer, tools=STRICT, schema={}).text == answer
    # The name comes too late to hold the arguments, so it is no call.
    late = '{"arguments": {"city": "Rome"}, "name": "weather"}'
    assert accepts(model, late, tools=STRICT) and says(model, late, tools=STRICT).text == late


@pytest.mark.parametrize("special", [MARKERS, ()], ids=["special", "spelt"])
def test_a_strict_tool_beside_reasoning_or_a_schema(special, tiny_llama, tmp_path):
    source, call = FORMATS["hermes"]
    model, _ = load_chat(tiny_llama, tmp_path, source + "{# <think> #}", special)
    for answer, is_allowed in ("Hi", True), (call, True), (call.replace("Oslo", "Rome"), False):
        thought = "So" if special else "A <tool_call> may do."
        assert accepts(model, f"\n<think>{thought}</think>\n\n{answer}", tools=STRICT) == is_allowed
    assert accepts(model, call, tools=STRICT, schema={})
    assert not accepts(model, call.replace("Oslo", "Rome"), tools=STRICT, schema={})


def test_tools_that_may_not_be_called_stay_out_of_the_prompt(tiny_llama, tmp_path):
    model, _ = load_chat(tiny_llama, tmp_path, FORMATS["hermes"][0])
    assert model.prepare(CHAT, tools=STRICT, tool_choice="none").request.prompt == model.chat_tokens(CHAT)


def test_the_checkpoints_bans_hold_where_a_schema_leaves_a_choice(model, monkeypatch):
    one, two = model.tokenize("12")[1:]
    monkeypatch.setattr(model, "defaults", {"bad_words_ids": [[one, one]], "min_new_tokens": 3})
    options = {"logit_bias": {1: 90, one: 60, two: 30}, "max_tokens": 8}
    assert model.generate("a", schema={"type": "integer"}, **options).text == "121"
    assert model.generate("a", schema={"const": 11}, **options).text.strip() == "11"


def test_samples_share_no_state_of_their_grammar(model):
    samples = list(model.prepare_samples([CHAT], 3, schema=SCHEMA, temperature=1.0, seed=1))
    for seed, sample in enumerate(samples, 1):
        model.run(sample.request)
        assert sample.poll().text == model.generate(CHAT, schema=SCHEMA, temperature=1.0, seed=seed).text


@pytest.mark.parametrize("special", [MARKERS, ()], ids=["special", "spelt"])
def test_reasoning_is_closed_at_its_limit(special, tiny_llama, tmp_path):
    model, _ = load_chat(tiny_llama, tmp_path, template(start="{{ '<think>' if opens }}"), special)
    opened = {"chat_template_kwargs": {"opens": True}, "logit_bias": {model.tokenize("a")[1]: 100}, "max_tokens": 20}
    reply = model.generate(CHAT, max_reasoning_tokens=3, **opened)
    assert reply.reasoning == "aaa" and set(reply.text) == {"a"}
    reply = model.generate(CHAT, max_reasoning_tokens=0, schema={"const": "a"}, **opened)
    assert (reply.reasoning, reply.text.strip()) == ("", '"a"')
    texts = ["abcde", " <think>a</think>abcde", "<think>ab</think>c", "<think>aé</think>c", "<think>abc</think>"]
    assert [accepts(model, text, max_reasoning_tokens=2) for text in texts] == [True] * 4 + [False]


@pytest.mark.parametrize("tokens", [(MARKERS, ()), ((), MARKERS), ((), ())], ids=["special", "added", "spelt"])
def test_a_model_may_think_first_and_only_its_answer_is_held(tokens, tiny_llama, tmp_path):
    start = "{{ {'on': '<think>\n', 'off': '<think></think>\n'}[mode] }}"
    model, _ = load_chat(tiny_llama, tmp_path, template(start=start), *tokens)
    texts = ["7", "<think>So, {é\n</think>\n\n7", "So</think>7", "<think>a</think>b", "<think>a", "a</think>b</think>7"]
    allowed = {None: [0, 1], "on": [2], "off": [0]}
    for mode, expected in allowed.items():
        options = {"schema": {"type": "integer"}, "chat_template_kwargs": {"mode": mode}}
        found = {at for at, text in enumerate(texts) if accepts(model, text, **options)}
        # An opener that is spelt out may also be part of a thought.
        assert found - ({1} if mode == "on" else set()) == set(expected)


def arrays(depth, inner):
    return inner if depth == 0 else {"type": "array", "items": arrays(depth - 1, inner)}


def chain(links, depth):
    steps = {f"a{at}": arrays(depth, {"$ref": f"#/$defs/a{at + 1}"}) for at in range(links)}
    return {"$ref": "#/$defs/a0", "$defs": steps | {f"a{links}": {}}}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, r'enforced: Unimplemented keys: \["uniqueItems"\]$'),
        ({"not": {"type": "string"}, "x-guidance": {"lenient": True}}, r'keys: \["not"\]'),
        ({"items": {"not": {"type": "string"}, "x-guidance": {"lenient": True}}}, r'keys: \["not"\]'),
        ({"type": "string", "format": "isbn"}, "Unknown format: isbn"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "Unsatisfiable"),
        ({"name": "x", "description": "y", "schema": {"type": "object"}}, r"any JSON.* \['name', 'schema'\]"),
        ({"capital": "string"}, "would allow any JSON"),
        ({"$ref": "other.json"}, "other.json"),
        ({"minimum": float("nan")}, "not valid JSON"),
        (arrays(70, {}), "nested over 64 levels"),
        (chain(3000, 0), "too many \\$refs"),
        ({"enum": list(range(30_000))}, "over 20,000 values"),
        ({"const": "a" * 200_001}, "over 200,000 characters"),
        ({"properties": {str(at): {} for at in range(501)}}, "over 500 entries in one 'properties'"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(schema, cause, model):
    with pytest.raises(ValueError, match=cause):
        model.prepare("a", schema=schema)


def test_a_schema_may_allow_anything_and_have_keys_of_its_own(model):
    assert accepts(model, "7", schema={}) and accepts(model, "7", schema={"title": "Any"})
    assert accepts(model, "7", schema={"minimum": 5, "x-unit": "m"})
    assert not accepts(model, "3", schema={"minimum": 5, "x-unit": "m"})


def test_the_deepest_schemas_within_the_limits_compile(model):
    assert accepts(model, "[[]]", schema=chain(78, 48)) and accepts(model, "7", schema=chain(1360, 0))


def test_options_that_a_schema_cannot_go_with(model):
    with pytest.raises(ValueError, match="ignore_eos cannot go with a schema"):
        model.prepare("a", schema={}, ignore_eos=True)
    with pytest.raises(ValueError, match="cannot continue"):
        model.prepare([*CHAT, {"role": "assistant", "content": "{"}], schema={})
    with pytest.raises(TypeError, match="as a mapping, got str"):
        model.prepare("a", schema="{}")


def test_llguidance_is_imported_only_for_a_schema():
    program = "import sys, tilewright; tilewright.load; sys.exit('llguidance' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
