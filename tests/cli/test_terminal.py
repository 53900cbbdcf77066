"""`chat` at a terminal."""

import json
import os
import signal
import sys

import pexpect
import pytest
from checkpoints import edit_json
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input

from tilewright.cli.editor import typed_messages

CODE = "def f():\n\tif x:\n\n        return 1"
# It shows what it was given, by refusing it.
TEMPLATE = (
    "{{ raise_exception(messages | map(attribute='content') | list | tojson) if 'def' in messages[-1].content }}?"
)
PASTE = "\x1b[200~{}\x1b[201~"


@pytest.mark.parametrize(
    ("keys", "messages"),
    [
        ([PASTE.format("  " + CODE.replace("\n", "\r")) + "\r"], ["  " + CODE]),
        ([CODE.replace("\n", "\r") + "\r"], [CODE]),
        ([CODE + "\n"], [CODE]),
        ([("x" * 1023 + "\r") * 3], ["\n".join(["x" * 1023] * 3)]),
        (["one\x1b\rtwo\r"], ["one\ntwo"]),
        (["half\x03whole\r"], ["whole"]),
        (["one\r", "\x1b[A!\r"], ["one", "one!"]),
    ],
    ids=["paste", "unmarked paste", "paste during a reply", "long paste", "alt-enter", "ctrl-c", "history"],
)
def test_keys(keys, messages):
    with create_pipe_input() as pipe, create_app_session(pipe):
        typed = typed_messages()
        for each, message in zip([*keys, "\x04"], [*messages, None], strict=True):
            pipe.send_text(each)
            assert next(typed, None) == message


def test_a_session(folder, tmp_path):
    (home := tmp_path / "home").mkdir()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("XDG_")}
    # Every token is "!", so no reply ends.
    edit_json(folder / "config.json", max_position_embeddings=10**6)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    edit_json(folder / "generation_config.json", sequence_bias=[[[3], 100.0]])
    chat = pexpect.spawn(
        sys.executable,
        ["-m", "tilewright", "chat", "-m", str(folder), "--device", "cpu", "--max-tokens", "999999"],
        env=environment | {"HOME": str(home), "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"},
        cwd=home,
        timeout=120,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )

    def type_at_the_prompt(keys):
        # The editor asks the terminal to mark pastes.
        chat.expect_exact("\x1b[?2004h")
        chat.send(keys)

    try:
        type_at_the_prompt("half a line\x03")
        type_at_the_prompt("Why?\r")
        chat.expect_exact("!!!")
        chat.sendintr()
        chat.expect_exact("Stopped")
        type_at_the_prompt(PASTE.format(CODE) + "\r")
        chat.expect(r"refuses these messages: (.*?)\r")
        assert json.loads(chat.match[1]) == [CODE]
        type_at_the_prompt("/bye\r")
        chat.expect(pexpect.EOF)
        assert chat.wait() == 0
    finally:
        chat.close(force=True)
    assert not [path for path in home.rglob("*") if path.is_file() and b"return 1" in path.read_bytes()]
