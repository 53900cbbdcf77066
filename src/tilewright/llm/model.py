"""The model that `tw.load` returns."""

from collections.abc import Collection, Generator, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tilewright.llm.cache.pool import CachePool
from tilewright.llm.engine.batch import Batch, Request
from tilewright.llm.engine.output import Completion, OutputState, Reply, stream_output
from tilewright.llm.engine.runner import Runner, Sampling
from tilewright.llm.engine.sequence import Sequence
from tilewright.llm.models.layers import Decoder
from tilewright.llm.text.prompts import Prompt, PromptReader, as_list, is_chat
from tilewright.llm.text.tokenizer import Tokenizer
from tilewright.ops._common.operands import require_count
from tilewright.ops.sampling import random_state
from tilewright.ops.sampling.contract import check as check_sampling
from tilewright.runtime.exhaustion import MemoryGuard

# A batch's pages and recordings are kept for the next, if they are within this or a quarter of the weights.
_KEPT_PAGE_BYTES = 256 << 20
_NO_LOGITS = np.zeros((0, 1), np.float32)


class _Options(NamedTuple):
    max_tokens: int
    sampling: Sampling
    seed: int | None
    stops: list[str]
    eos_tokens: set[int]


class Model:
    """A prompt is raw text, token ids, or chat messages such as `[{"role": "user", "content": "Hi"}]`."""

    def __init__(
        self,
        decoder: Decoder,
        tokenizer: Tokenizer,
        eos_tokens: Collection[int],
        device: str,
        context: int,
        weight_bytes: int,
    ) -> None:
        self._decoder, self._tokenizer, self._eos_tokens = decoder, tokenizer, eos_tokens
        self._runner = Runner(decoder)
        self._sequences = CachePool(partial(Sequence, self._runner, context, weight_bytes), decoder.device)
        self._batches = CachePool(partial(Batch, self._runner, weight_bytes), decoder.device)
        self.device = device
        self.context = context
        self.weight_bytes = weight_bytes
        self.dtype = decoder.dtype
        self.vocab_size: int = decoder.embedding.shape[0]
        self.has_chat_template = tokenizer.has_template
        self._prompts = PromptReader(tokenizer, self.vocab_size)

    def tokenize(self, text: str) -> list[int]:
        """Adds a BOS token if the tokenizer does."""
        if not isinstance(text, str):
            raise TypeError(f"tokenize takes text, got {type(text).__name__}")
        return self._tokenizer.encode(text)

    def detokenize(self, tokens: Iterable[int]) -> str:
        """Leaves out special tokens."""
        return self._tokenizer.decode(self._prompts.checked(as_list(tokens)))

    def logits(self, tokens: Iterable[int]) -> np.ndarray:
        """The float32 scores of each token's successor, `(len(tokens), vocab)`."""
        ids = self._prompts.fitted(as_list(tokens), self.context)
        with self._guard(f"the logits of {len(ids):,} tokens do not fit; give fewer"):
            return self._logits(ids)

    def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int = 256,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        seed: int | None = None,
        stop: str | Iterable[str] = (),
        ignore_eos: bool = False,
    ) -> Completion:
        """Continue `prompt` until an EOS token, a `stop` string, `max_tokens` or the end of the context."""
        return self.stream(
            prompt, max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p,
            seed=seed, stop=stop, ignore_eos=ignore_eos,
        ).finish()  # fmt: skip

    def stream(
        self,
        prompt: Prompt,
        *,
        max_tokens: int = 256,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        seed: int | None = None,
        stop: str | Iterable[str] = (),
        ignore_eos: bool = False,
    ) -> Reply:
        """As `generate`, but an iterator over the text as it comes. Bad arguments raise now, not at the first piece."""
        options = self._options(max_tokens, Sampling(temperature, top_k, top_p, min_p), seed, stop, ignore_eos)
        request = self._request(0, prompt, options)
        return Reply(stream_output(self._new_tokens(request, options.sampling), request.output))

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        *,
        max_tokens: int = 256,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        seed: int | None = None,
        stop: str | Iterable[str] = (),
        ignore_eos: bool = False,
        batch_size: int = 32,
    ) -> list[Completion]:
        """What `generate` gives each prompt, with up to `batch_size` decoded at a time. All are checked first."""
        if isinstance(prompts, str):
            raise TypeError("generate_batch takes a list of prompts, got one string")
        require_count("generate_batch", "batch_size", batch_size, least=1)
        options = self._options(max_tokens, Sampling(temperature, top_k, top_p, min_p), seed, stop, ignore_eos)
        requests = []
        for index, prompt in enumerate(prompts):
            try:
                requests.append(self._request(index, prompt, options))
            except (ValueError, TypeError, IndexError) as error:
                kind = next(kind for kind in (ValueError, TypeError, IndexError) if isinstance(error, kind))
                raise kind(f"prompt {index}: {error}") from None
        size = f"{min(batch_size, len(requests)):,} replies at once"
        with self._guard(f"{size} do not fit; lower batch_size or max_tokens, or shorten the prompts"):
            self._run_batch(requests, options.sampling, batch_size)
        return [request.output.finish() for request in requests]

    def __repr__(self) -> str:
        layers = len(self._decoder.layers)
        return f"Model(layers={layers}, dtype={self.dtype!r}, device={self.device!r}, context={self.context})"

    def _options(
        self, max_tokens: int, sampling: Sampling, seed: int | None, stop: str | Iterable[str], ignore_eos: bool
    ) -> _Options:
        require_count("generate", "max_tokens", max_tokens, least=0)
        check_sampling(_NO_LOGITS, random_state(seed, device="cpu"), *sampling)
        stops = [stop] if isinstance(stop, str) else list(stop or ())
        if not all(isinstance(text, str) and text for text in stops):
            raise ValueError(f"generate: each stop must be a string that is not empty, got {stops!r}")
        if stops and not self._tokenizer.is_present:
            raise ValueError("generate: stop strings need a tokenizer, and this model has none")
        # Special tokens leave no text, so a stop string that spells one is looked for by its id.
        ends = {*(() if ignore_eos else self._eos_tokens), *self._tokenizer.special_tokens(stops)}
        return _Options(max_tokens, sampling, seed, stops, ends)

    def _request(self, number: int, prompt: Prompt, options: _Options) -> Request:
        prompt = prompt if isinstance(prompt, str) else as_list(prompt)
        ids = self._prompt_ids(prompt)
        decode = self._tokenizer.decode if self._tokenizer.is_present else lambda _: ""
        output = OutputState(decode, options.eos_tokens, options.stops, len(ids), () if is_chat(prompt) else ids)
        count = min(options.max_tokens, self.context - len(ids))
        return Request(number, ids, count, random_state(options.seed, device="cpu"), output)

    def _prompt_ids(self, prompt: str | list[Any]) -> list[int]:
        return self._prompts.ids(prompt, self.context)

    def _new_tokens(self, request: Request, sampling: Sampling) -> Generator[int, None, None]:
        if request.count:
            size = f"a prompt of {len(request.prompt):,} tokens and a reply of up to {request.count:,}"
            with self._guard(f"{size} do not fit; shorten either, or quantize the model"):
                yield from self._continued(request, sampling)

    def _continued(self, request: Request, sampling: Sampling) -> Iterator[int]:
        with self._sequences.acquire() as sequence:
            reused = sequence.reusable(request.prompt)
            request.output.begin(reused)
            yield from sequence.generate(request.prompt, reused, request.count, sampling, request.random)

    def _logits(self, ids: list[int]) -> np.ndarray:
        with self._sequences.acquire() as sequence:
            return sequence.logits(ids)

    def _run_batch(self, requests: list[Request], sampling: Sampling, batch_size: int) -> None:
        with self._batches.acquire() as batch:
            batch.generate(requests, sampling, batch_size)
        if batch.cache.nbytes > max(self.weight_bytes // 4, _KEPT_PAGE_BYTES):
            self._batches.idle.clear()

    def _guard(self, need: str) -> MemoryGuard:
        return MemoryGuard(self._runner.device, need, forget=self._drop_caches)

    def _drop_caches(self) -> None:
        self._sequences.idle.clear()
        self._batches.idle.clear()
