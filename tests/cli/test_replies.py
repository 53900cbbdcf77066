"""What `generate` and `chat` ask of a model, and how they show its replies."""

import json
import re

import pytest
from chats import load_chat, template
from checkpoints import edit_json
from commands import command
from servers import Puppet

import tilewright as tw

REASONING = template(
    body="{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}",
    start="{% if enable_thinking is false %}<think></think>{% endif %}",
)


@pytest.fixture
def puppet(tiny_llama, tmp_path, monkeypatch):
    """The model of every command, whatever it names."""
    model, _ = load_chat(tiny_llama, tmp_path, REASONING)
    monkeypatch.setattr("tilewright.cli.loading.load_model", lambda *_, **__: model)
    puppet = Puppet(model, monkeypatch)
    puppet.say("Ok")
    return puppet


def asked(puppet):
    """The last prompt's messages, as "role: content"."""
    return re.findall("<turn>(.*?)</s>", puppet.prompt, re.DOTALL)


@pytest.mark.parametrize(
    ("piped", "prompt", "message"),
    [
        ("  one\n  two\n", ["Sum this up"], "  one\n  two\n\nSum this up"),
        ("\ufeffé\r\ntwo\r\n".encode("utf-16-le"), ["Sum"], "é\ntwo\n\nSum"),
        ("", ["Why?"], "Why?"),
        ("Why?\n", ["-"], "Why?"),
    ],
)
def test_piped_text_and_the_prompt_are_both_used(puppet, piped, prompt, message):
    assert command("generate", *prompt, piped=piped)[:2] == (0, "Ok\n")
    assert asked(puppet) == [f"user: {message}"]


def test_a_terminal_is_not_read(puppet):
    assert command("generate", "Why?", piped="typed ahead", terminals=["stdin"])[0] == 0
    assert asked(puppet) == ["user: Why?"]


def test_reasoning_stays_apart_and_goes_back_to_the_template(puppet):
    puppet.say("<think>Hm.</think>Ok")
    status, out, err = command("chat", piped="One\nTwo\n")
    assert (status, out, err.count("Thinking: Hm.\n")) == (0, "Ok\nOk\n", 2)
    assert asked(puppet) == ["user: One", "assistant: <think>Hm.</think>Ok", "user: Two"]
    assert command("generate", "One")[1] == "Ok\n"
    result = json.loads(command("generate", "One", "--json")[1])
    assert (result["text"], result["reasoning"]) == ("Ok", "Hm.")


def test_only_a_limit_that_was_given_counts_reasoning(puppet):
    puppet.say(f"<think>{'h' * 270}</think>Ok")
    assert command("generate", "One")[1] == "Ok\n"
    _, out, err = command("generate", "One", "--max-tokens", 9)
    assert out == "\n" and "reply 9 tokens" in err and "cut at --max-tokens" in err


@pytest.mark.parametrize("at_once", [1, 7, 16])
def test_an_answer_is_cut_alike_however_many_tokens_a_step_gives(puppet, monkeypatch, at_once):
    step = puppet._step
    monkeypatch.setattr(puppet, "_step", lambda: [each for _ in range(at_once) for each in step()])
    puppet.say(f"<think>Hm.</think>{'h' * 300}")
    assert command("generate", "One")[1] == "h" * 255 + "\n"


def test_thinking_is_switched_by_the_template(puppet, tiny_llama, monkeypatch):
    for flag, end in ("--think", "assistant:"), ("--no-think", "<think></think>"):
        assert "no switch" not in command("generate", "One", flag)[2] and puppet.prompt.endswith(end)
    monkeypatch.undo()
    assert (
        "no switch" in command("generate", "One", "--think", "-m", tiny_llama, "--device", "cpu", "--max-tokens", 1)[2]
    )


def test_a_reply_cannot_drive_the_terminal(puppet):
    text = "a\x1b]0;title\x07\x9b2J\r\tb"
    puppet.say(f"<think>{text}</think>{text}")
    _, out, err = command("generate", "One", terminals=["stdout", "stderr"])
    assert out == "a\\x1b]0;title\\x07\\x9b2J\\r\tb\n"
    assert re.sub("\x1b\\[[02]m", "", err).count(f"Thinking: {out}") == 1
    assert command("generate", "One", terminals=["stderr"])[1] == "a\\x1b]0;title\x07\\x9b2J\r\tb\n"
    assert command("generate", "One")[1] == f"{text}\n"


def test_nor_can_a_template(folder):
    (folder / "chat_template.jinja").write_text("{{ raise_exception('\x1b[2J') }}")
    assert command("generate", "One", "-m", folder, "--device", "cpu")[2].endswith(": \\x1b[2J\n")


@pytest.mark.parametrize("leave", ["/bye", "/exit"])
def test_commands_are_not_sent(puppet, leave):
    status, out, err = command(
        "chat", piped=f"\ufeffOne\r\n/clear\n/help\n/tmp is full\n/nonsense\n/a/b\n{leave}\nTwo\n"
    )
    assert asked(puppet) == ["user: /tmp is full", "assistant: Ok", "user: /a/b"]
    assert (status, out) == (1, "Ok\n" * 3) and "unknown command /nonsense" in err and "Ctrl-C" in err


def test_a_full_context_drops_the_oldest_turns(puppet):
    lines = [f"{number:040}" for number in range(12)]
    piped = "\n".join([*lines[:-1], "x" * 600, lines[-1]])
    status, out, err = command("chat", "--system", "Be brief", piped=piped)
    system, *kept = asked(puppet)
    assert (status, out, system) == (1, "Ok\n" * 12, "system: Be brief")
    assert len(kept) > 5 and kept[::2] == [f"user: {line}" for line in lines[-len(kept) // 2 :]]
    dropped = [int(count or 1) for count in re.findall(r"the oldest (\d*) ?turn", err)]
    assert sum(dropped) == 12 - len(kept[::2]) > len(dropped) and err.count("and the context holds 512") == 1
    assert max(len(request.prompt) for request in puppet.requests) <= 512 * 3 // 4


def test_flags_go_over_the_checkpoints_settings(folder):
    edit_json(folder / "generation_config.json", do_sample=True, temperature=1.5, top_k=30, max_new_tokens=12)
    model, replies = tw.load(folder, device="cpu"), set()
    changes = {"temperature": 0, "top_k": 2, "repetition_penalty": 0.5, "presence_penalty": -3, "frequency_penalty": -9}
    for options in {}, *({name: value} for name, value in changes.items()):
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        out = command("generate", "Why?", "--raw", "--json", "-m", folder, "--device", "cpu", "--seed", 0, *flags)[1]
        assert json.loads(out)["tokens"] == model.generate("Why?", seed=0, **options).tokens
        replies.add(tuple(json.loads(out)["tokens"]))
    assert len(replies) == 1 + len(changes)


def test_a_schema_from_a_file(tiny_llama, tmp_path):
    path, common = tmp_path / "schema.json", ("-m", tiny_llama, "--device", "cpu", "--schema")
    path.write_text('{\r\n"enum": ["Köln"]}', encoding="utf-8-sig")
    assert json.loads(command("chat", *common, path, piped="Where?")[1]) == "Köln"
    path.write_text("{")
    status, _, err = command("generate", "Where?", *common, path)
    assert status == 1 and f"{path}: this is not valid JSON" in err


def test_version():
    assert command("--version") == (0, f"tilewright {tw.__version__}\n", "")
