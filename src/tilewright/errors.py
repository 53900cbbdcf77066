"""The exceptions that Tilewright adds to Python's own."""

from os import PathLike

_OUT_OF_MEMORY = ("error: out of memory", "]: out of memory", "BLAS_STATUS_ALLOC_FAILED", "can't allocate memory")


class UnsupportedError(RuntimeError):
    """A valid request that this back end or device cannot serve. The message names the limit, or what would work."""


class OutOfMemoryError(UnsupportedError, MemoryError):
    """The device had no room. What the call took has been given back, and a smaller job can follow."""


class FileFormatError(ValueError):
    """A file that cannot be used. The message names the file and the cause."""

    def __init__(self, path: str | PathLike[str], cause: str) -> None:
        super().__init__(path, cause)
        self.path = path
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}"


class ContextLengthError(ValueError):
    """A prompt past the context. One far past it is not tokenised to its end: `prompt_tokens` is then a lower bound."""

    def __init__(self, prompt_tokens: int, context: int, is_exact: bool = True) -> None:
        super().__init__(prompt_tokens, context, is_exact)
        self.prompt_tokens = prompt_tokens
        self.context = context
        self.is_exact = is_exact
        # Says which prompt of a batch it is.
        self.prefix = ""

    def __str__(self) -> str:
        count = f"{'' if self.is_exact else 'more than '}{self.prompt_tokens}"
        return f"{self.prefix}the prompt has {count} tokens, and the context holds {self.context}"


def is_out_of_memory(error: BaseException) -> bool:
    """torch's allocator has an error of its own, but CUDA, cuBLAS, Triton and torch on a CPU have only their words."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)
