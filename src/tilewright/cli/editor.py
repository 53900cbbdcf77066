"""The line editor of `chat`. Its history stays in memory."""

from collections.abc import Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output

from tilewright.cli.console import note

_SPACE_KEYS = (Keys.ControlM, Keys.ControlJ, Keys.ControlI)


def typed_messages() -> Iterator[str]:
    """Until Ctrl-D."""
    session: PromptSession[str] = PromptSession(
        "> ",
        multiline=True,
        prompt_continuation="  ",
        key_bindings=_bindings(),
        enable_suspend=True,
        # With stdout in a file or a pipe, the prompt goes to stderr.
        output=create_output(always_prefer_tty=True),
    )
    while True:
        try:
            message = session.prompt()
        except KeyboardInterrupt:
            if not session.default_buffer.text:
                note("To leave, type /bye or press Ctrl-D.")
        except EOFError:
            return
        else:
            yield message


def _bindings() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter")
    def send(event: KeyPressEvent) -> None:
        if _is_pasting(event):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    keys.add("tab")(lambda event: event.current_buffer.insert_text("\t"))
    return keys


def _is_pasting(event: KeyPressEvent) -> bool:
    """Most terminals mark a paste, but not one made during a reply. Unmarked, its next line is already waiting."""
    processor = event.app.key_processor
    processor.feed_multiple(event.app.input.read_keys())
    return any(press.key in _SPACE_KEYS or not isinstance(press.key, Keys) for press in processor.input_queue)
