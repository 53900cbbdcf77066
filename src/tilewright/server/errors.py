"""What a client is told of a failure, and what the log is. An exception's message may quote a prompt."""

import logging
import traceback

from tilewright.errors import ContextLengthError, FileFormatError, UnsupportedError

_log = logging.getLogger("tilewright.server")


class APIError(Exception):
    """Each protocol writes it in its own form. `param` is the field at fault."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.code, self.param = status, message, code, param


def refusal(error: Exception) -> APIError:
    """For what was raised while a request was read and checked."""
    if isinstance(error, ContextLengthError):
        # Agents look for these words and this code, and then shorten the conversation.
        return APIError(400, f"prompt is too long: {error}", "context_length_exceeded")
    if isinstance(error, FileFormatError):
        # The server's paths are not for its clients.
        return APIError(400, error.cause)
    if isinstance(error, RecursionError):
        return APIError(400, "the request is nested too deeply")
    if isinstance(error, ValueError | TypeError | IndexError | UnsupportedError):
        return APIError(400, str(error).removeprefix("generate: "))
    return failure(error)


def failure(error: Exception, *, is_private: bool = True) -> APIError:
    """For what went wrong on this side. The message of an error that `is_private` stays out of the log."""
    if isinstance(error, APIError):
        return error
    name = type(error).__name__
    stack = "".join(traceback.format_tb(error.__traceback__))
    _log.error("A request failed with %s\n%s", name if is_private else f"{name}: {error}", stack)
    return APIError(500, f"the server failed with {name}: {error}", "server_error")
