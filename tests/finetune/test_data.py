"""Which tokens are scored, what a bad line says, and how examples are batched and packed."""

import itertools
import json

import numpy as np
import pytest
from chats import FORMATS, WEATHER, load_chat, template

import tilewright as tw
from tilewright.finetune import batches
from tilewright.finetune.batches import Sequence
from tilewright.finetune.examples import read_examples
from tilewright.finetune.scoring import Scorer


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


TWO_TURNS = [user("Q1"), assistant("A1", reasoning_content="R1"), user("Q2"), assistant("A2")]
GOOD = json.dumps({"text": "fine"})


@pytest.fixture(scope="module")
def model(tiny_llama):
    return tw.load(tiny_llama, device="cpu")


def read(model, path, content, length=500, ends=()):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    scorer = Scorer(model._tokenizer, {*model._eos_tokens, *ends}, model.vocab_size, length)
    return read_examples(path, scorer, lambda *_: None)


def shown(model, sequence):
    """With «» around what is scored."""
    runs = itertools.groupby(zip(*sequence, strict=True), key=lambda pair: pair[1])
    texts = [(b"".join(model.token_bytes(int(x)) for x, _ in run).decode(), is_scored) for is_scored, run in runs]
    return "".join(f"«{text}»" if is_scored else text for text, is_scored in texts)


def scored(model, tmp_path, ends=(), **record):
    (example,) = read(model, tmp_path / "data.jsonl", json.dumps(record), ends=ends).examples
    return [shown(model, sequence) for sequence in example]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"text": "Köln"}, "<s>«Köln</s>»"),
        ({"text": "<s>a</s>"}, "<s>«a</s>»"),
        ({"prompt": "2+2=", "completion": "4", "text": None}, "<s>2+2=«4</s>»"),
        ({"messages": [user("Q"), assistant("A"), user("?")]}, "<s><turn>user: Q</s>\n<turn>assistant:« A</s>»"),
        (
            {"messages": TWO_TURNS},
            "<s><turn>user: Q1</s>\n<turn>assistant:« A1</s>»\n<turn>user: Q2</s>\n<turn>assistant:« A2</s>»",
        ),
        *(
            (record, "<s><turn>user: Q1</s>\n<turn>assistant: A1</s>\n<turn>user: Q2</s>\n<turn>assistant:« A2</s>»")
            for record in (
                {"prompt": TWO_TURNS[:3], "completion": TWO_TURNS[3:]},
                {"messages": [user("Q1"), assistant("A1", weight=0), *TWO_TURNS[2:]]},
            )
        ),
    ],
)
def test_only_a_reply_and_its_end_token_are_scored(record, expected, model, tmp_path):
    assert scored(model, tmp_path, **record) == [expected]


_LAST_REASONS = "{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
_CLOSED = " <think></think>"
_SYSTEM_LAST = "{% if loop.last and m.role == 'user' %}Be brief. {% endif %}"
_OPEN_ENDED = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}{{ '<assistant>' * add_generation_prompt }}"
)


@pytest.mark.parametrize(
    ("source", "replies"),
    [
        # As Qwen3, which keeps only the last turn's reasoning.
        (template(_LAST_REASONS + "{{ m.content }}"), [" <think>R1</think>A1</s>", " <think></think>A2</s>"]),
        # As DeepSeek-R1, whose prompt opens the reasoning, and whose history has none.
        (template(start=" <think>"), ["R1\n</think>\n\nA1</s>", "\n</think>\n\nA2</s>"]),
        # As GLM-4.7, whose history only closes it.
        (
            template("{{ '</think>' * (m.role == 'assistant') }}{{ m.content }}", start=" <think>"),
            ["R1</think>A1</s>", "</think>A2</s>"],
        ),
        # As Gemma 4, whose prompt has an empty thought that its history lacks.
        (template(start=_CLOSED), ["A1</s>", "A2</s>"]),
        # As Mistral NeMo, which moves the instructions to the last question.
        (template(_SYSTEM_LAST + "{{ m.content }}"), ["A1</s>", "A2</s>"]),
    ],
)
def test_each_reply_follows_the_prompt_that_generate_uses(source, replies, tiny_llama, tmp_path):
    model, _ = load_chat(tiny_llama, tmp_path / "model", source)
    prompts = [b"".join(map(model.token_bytes, model.chat_tokens(TWO_TURNS[:n]))).decode() for n in (1, 3)]
    assert scored(model, tmp_path, messages=TWO_TURNS) == [f"{p}«{r}»" for p, r in zip(prompts, replies, strict=True)]


def test_a_reply_keeps_its_channel_where_it_changes_how_the_history_is_written(tiny_llama, tmp_path):
    """As gpt-oss, which drops the reasoning of a call once an answer follows."""
    earlier = "{{ m.reasoning_content if messages[-1].role != 'assistant' }}"
    body = earlier + "{{ '<final>' * (m.role == 'assistant') }}{{ m.content }}"
    model, _ = load_chat(tiny_llama, tmp_path / "model", template(body))
    last = scored(model, tmp_path, messages=TWO_TURNS)[-1]
    assert "R1<final>A1" in last and last.endswith("Q2</s><turn>assistant:« <final>A2</s>»")


def test_a_reply_whose_start_cannot_be_found_is_refused(tiny_llama, tmp_path):
    model, _ = load_chat(tiny_llama, tmp_path / "model", template("{{ messages[-1].content }}{{ m.content }}"))
    with pytest.raises(tw.FileFormatError, match=r"line 1: .* does not show where message 1 starts"):
        scored(model, tmp_path, messages=TWO_TURNS)


def test_reasoning_that_the_prompt_opens_is_not_opened_again(tiny_llama, tmp_path):
    model, _ = load_chat(tiny_llama, tmp_path / "model", template(start=" <think>\n"))
    (text,) = scored(model, tmp_path, messages=[user("Q"), assistant("<think>R</think>A")])
    assert text.endswith("assistant: <think>\n«R</think>A</s>»")


@pytest.mark.parametrize(
    ("source", "lost"),
    [
        (template(), [1]),
        (template("{{ m.content.split('</think>')[-1] }}"), [1, 2]),
        (template(_LAST_REASONS + "{{ m.content }}"), []),
        (template(start=" <think>"), []),
    ],
)
def test_reasoning_that_the_template_leaves_out_is_counted(source, lost, tiny_llama, tmp_path):
    model, _ = load_chat(tiny_llama, tmp_path / "model", source)
    replies = assistant("A", reasoning_content="R</s>"), assistant("<think>R</think>A"), assistant("A")
    content = "\n".join(json.dumps({"messages": [user("Q"), each]}) for each in replies)
    assert read(model, tmp_path / "data.jsonl", content).lost_reasoning == lost


@pytest.mark.parametrize("reply", [assistant("A", reasoning="R"), assistant("<think>R</think>\nA")])
def test_reasoning_does_not_follow_a_prompt_that_has_closed_it(reply, tiny_llama, tmp_path):
    """As Qwen3 with thinking off, whose template still writes the last turn's."""
    model, _ = load_chat(tiny_llama, tmp_path / "model", template(_LAST_REASONS + "{{ m.content }}", start=_CLOSED))
    data = read(model, tmp_path / "data.jsonl", json.dumps({"messages": [user("Q"), reply]}))
    assert shown(model, data.examples[0][0]).endswith(f"assistant:{_CLOSED}«A</s>»") and data.lost_reasoning == [1]


_THOUGHT = "<|channel>thought\nR<channel|>.\n<channel|>"
_GEMMA = (
    "{# tool_calls <|tool_call> <|channel>thought <channel|> #}{% for m in messages %}<|turn>model\n{{ m.content }}"
    "{% for r in m.tool_responses %}{{ r.response }}<tool_response|>{% else %}</s>{% endfor %}{% endfor %}"
    "{{ '<|turn>model\n' * add_generation_prompt }}"
)


@pytest.mark.parametrize("is_asked", [True, False])
def test_gemma_4_learns_the_reasoning_that_it_is_asked_for(is_asked, tiny_llama, tmp_path):
    model, _ = load_chat(tiny_llama, tmp_path / "model", _GEMMA, special=["<|channel>", "<channel|>"])
    messages = [user("Q"), assistant("A", reasoning_content="R<channel|>.")]
    content = json.dumps({"messages": messages, "chat_template_kwargs": {"enable_thinking": is_asked}})
    data = read(model, tmp_path / "data.jsonl", content)
    (sequence,), closer = data.examples[0], model.tokenize("<channel|>")[-1]
    assert shown(model, sequence).endswith(f"<|turn>model\n«{_THOUGHT * is_asked}A</s>»")
    assert list(sequence.tokens).count(closer) == is_asked and data.lost_reasoning == [1] * (not is_asked)


def test_gemma_4_does_not_learn_the_turn_that_its_first_template_opens_after_results(tiny_llama, tmp_path):
    model, _ = load_chat(tiny_llama, tmp_path / "model", _GEMMA)
    call = assistant("", tool_calls=[{"name": "f", "arguments": {}}], weight=0)
    (text,) = scored(model, tmp_path, messages=[user("Q"), call, {"role": "tool", "content": "17"}, assistant("A")])
    assert text.endswith("17<tool_response|>«A</s>»")


def test_a_turn_that_only_the_next_one_ends(tiny_llama, tmp_path):
    model, _ = load_chat(tiny_llama, tmp_path / "model", _OPEN_ENDED, special=["<user>", "<assistant>"])
    found = scored(model, tmp_path, ends=model.tokenize("<user>")[1:], messages=TWO_TURNS)
    assert found == ["<user>Q1<assistant>«A1<user>»Q2<assistant>«A2<user>»"]


def test_a_call_is_scored_and_its_result_is_not(tiny_llama, tmp_path):
    source, written = FORMATS["hermes"]
    model, _ = load_chat(tiny_llama, tmp_path / "model", source)
    call = {"type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [user("Q"), assistant(None, tool_calls=[call]), {"role": "tool", "content": "17"}, assistant("A")]
    (text,) = scored(model, tmp_path, messages=messages, tools=[WEATHER])
    assert "Today's weather" in text
    assert text.endswith(f"<turn>assistant:« {written}</s>»<turn>tool: 17</s><turn>assistant:« A</s>»")


def test_a_control_token_in_a_reply_is_text_and_does_not_end_it(model, tmp_path):
    content = json.dumps({"messages": [user("Q"), assistant("a</s>b")]})
    ((tokens, is_scored),) = read(model, tmp_path / "data.jsonl", content).examples[0]
    assert model.detokenize(tokens[is_scored]) == " a</s>b" and list(tokens[is_scored]).count(1) == 1


def test_no_token_spans_a_prompt_and_its_completion(tiny_llama, tmp_path):
    model, _ = load_chat(tiny_llama, tmp_path / "model", template(), ordinary=["ab"])
    assert scored(model, tmp_path, prompt="a", completion="bc") == ["<s>a«bc</s>»"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": "a"', r"this is not JSON \(Expecting ',' delimiter at column 13\)"),
        ('[{"text": "a"}]', "each line must be one JSON object"),
        ('{"text": "a", "text": "b"}', "the key 'text' has two values"),
        ("[" * 100_000, "nested too deeply"),
        (b'{"text": "K\xf6ln"}', "not UTF-8"),
        ('{"text": "\\ud800"}', "lone surrogate"),
        ({"text": " "}, "'text' must be text that is not empty"),
        ({"text": 3}, "'text' must be text"),
        ({"instruction": "a", "output": "b"}, r"this one's keys are \['instruction', 'output'\]"),
        ({"prompt": "a", "text": "b"}, "this one's keys are"),
        ({"prompt": "a", "completion": 4}, "must both be text"),
        ({"messages": "Hi"}, "'messages' must be a list"),
        ({"messages": [user("a")]}, "no reply from the assistant"),
        ({"messages": [user("a")], "completion": "b"}, "both 'messages' and 'completion'"),
        ({"messages": [{"from": "human", "value": "a"}]}, "message 0 must be a mapping with a 'role'"),
        ({"messages": [*TWO_TURNS[:3], {"role": "gpt", "content": "b"}]}, "message 3 has the role 'gpt'"),
        ({"messages": [user("a"), {"role": "assistant", "text": "b"}]}, "message 1 has no 'content'"),
        ({"messages": [user("a"), assistant("b", weight=0.5)]}, "the weight 0.5"),
        ({"messages": [user([{"type": "image_url"}]), assistant("b")]}, "only text is supported"),
        ({"messages": TWO_TURNS, "tools": [WEATHER]}, "no place for tools"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_line_is_named(line, cause, model, tmp_path):
    line = json.dumps(line) if isinstance(line, dict) else line
    line = line if isinstance(line, bytes) else line.encode()
    with pytest.raises(tw.FileFormatError, match=rf"data.jsonl: line 3: .*{cause}.* \(line 5 is bad too\)$"):
        read(model, tmp_path / "data.jsonl", b"\n".join([GOOD.encode(), b"", line, GOOD.encode(), line]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_editors_save_them(encoding, newline, model, tmp_path):
    content = newline.join(['{"text": "Köln\u2028\ufffd", "id": 7}', " ", GOOD, ""]).encode(encoding)
    examples, _, unused, _ = read(model, tmp_path / "data.jsonl", content)
    assert [shown(model, x) for (x,) in examples] == ["<s>«Köln\u2028\ufffd</s>»", "<s>«fine</s>»"] and unused == ["id"]


def test_a_long_example_is_counted_and_never_cut(model, tmp_path):
    lines = [{"text": "12345678"}, {"text": "123456789"}, {"messages": TWO_TURNS}, {"text": "a" * 3_000_000}]
    content = "\n".join(map(json.dumps, lines))
    examples, too_long, *_ = read(model, tmp_path / "data.jsonl", content, length=10)
    assert [shown(model, x) for (x,) in examples] == ["<s>«12345678</s>»"] and too_long == [2, 3, 4]
    with pytest.raises(tw.FileFormatError, match="every example has over 9 tokens; raise --length"):
        read(model, tmp_path / "data.jsonl", content, length=9)


def test_each_pass_takes_every_example_once_and_none_that_is_held_out():
    kept, held = batches.hold_out(list(range(30)), 0.1, seed=0)
    passes = [[batches.batch_of(kept, 8, 0, step) for step in range(at, at + 4)] for at in (0, 4)]
    assert len(held) == 3 and sorted(kept + held) == list(range(30)) and passes[0] != passes[1]
    for each in passes:
        assert sorted(itertools.chain(*each)) == kept and {len(batch) for batch in each} == {6, 7}


def test_packs_are_full_and_ranks_share_them_evenly():
    examples = [[Sequence(np.full(n + 1, n), np.arange(n + 1) > 0)] for n in (3, 9, 1, 5, 7, 5, 4, 6)]
    shares = [batches.packs_of(examples, 10, rank, 2) for rank in range(2)]
    assert [sum(len(pack.tokens) for pack in packs) for packs in shares] == [21, 19]
    assert [np.diff(pack.offsets).tolist() for pack in batches.packs_of(examples, 10)] == [
        [9, 1],
        [7, 3],
        [6, 4],
        [5, 5],
    ]
    assert sorted(np.concatenate([np.diff(x.offsets) for packs in shares for x in packs])) == [1, 3, 4, 5, 5, 6, 7, 9]


def test_padding_is_a_sequence_of_its_own_and_is_not_scored():
    (pack,) = batches.packs_of([[Sequence(np.array([5, 6, 7, 8]), np.array([0, 0, 1, 1], bool))]], 10, multiple=5)
    assert [each.tolist() for each in pack] == [[5, 6, 7, 0, 0], [0, 1, 2, 0, 1], [0, 3, 5], [1, 2], [7, 8]]
