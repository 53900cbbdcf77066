"""`/v1/completions`: raw prompts, which evaluation harnesses also have scored."""

import codecs
from collections.abc import Iterator
from functools import cached_property
from typing import Any, ClassVar

from tilewright.llm import Completion, Model, TokenLogprob
from tilewright.llm.text.completion import Delta
from tilewright.llm.text.generation import Generation
from tilewright.server.errors import APIError
from tilewright.server.protocol import JSON, ChoicesBody, ChoicesExchange, dump, finite


class _Body(ChoicesBody):
    HARMLESS = ("user", "cache_prompt")
    NEUTRAL: ClassVar = {"best_of": [1], "suffix": [""], "skip_special_tokens": [True]}

    prompt: Any
    # The protocol's default.
    max_tokens: int = 16
    echo: bool = False
    logprobs: int | None = None


class Completions(ChoicesExchange[_Body]):
    BODY = _Body
    ID_PREFIX = "cmpl-"
    OBJECT = CHUNK_OBJECT = "text_completion"

    @property
    def choices(self) -> int:
        return len(self._prompts) * self.body.n

    def prepare(self) -> Iterator[Generation]:
        body = self.body
        self.is_slow = body.echo or body.logprobs is not None
        self._offsets: dict[int, _Offsets] = {}
        scored = body.logprobs if body.echo else None
        return self.samples(self._prompts, max_tokens=body.max_tokens, logprobs=body.logprobs, prompt_logprobs=scored)

    def choice(self, index: int, completion: Completion) -> JSON:
        logprobs = [*(completion.logprobs or ()), *self._ending_logprobs(index, completion)]
        return self._choice(index, completion.text, logprobs, completion.finish_reason)

    def events(self, index: int, delta: Delta) -> str:
        if not self.is_slow:
            choice = f'{{"index":{index},"text":{dump(delta.text)},"logprobs":null,"finish_reason":null}}'
            return self.chunk(choice) if delta.text else ""
        # The prompt's scores come first, and are known only with the completion.
        if self.body.echo and self.body.logprobs is not None:
            return ""
        return self.chunk(dump(self._choice(index, delta.text, delta.logprobs, None)))

    def ending(self, index: int, completion: Completion) -> str:
        if self.body.echo and self.body.logprobs is not None:
            return self.chunk(dump(self.choice(index, completion)))
        return self.chunk(dump(self._choice(index, "", [], completion.finish_reason)))

    @cached_property
    def _prompts(self) -> list[Any]:
        prompt = self.body.prompt
        is_many = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        prompts = prompt if is_many else [prompt]
        for each in prompts:
            if not (isinstance(each, str) or (isinstance(each, list) and all(type(x) is int for x in each[:1]))):
                raise APIError(400, "prompt must be text, token ids, or a list of either", param="prompt")
        return prompts

    def _ending_logprobs(self, index: int, completion: Completion) -> list[TokenLogprob]:
        """Harnesses ask for one token, and cut one score off the end: the prompt's, if an EOS had none."""
        request, count = self.generations[index].request, len(completion.tokens)
        after = request.logprobs[count : count + 1] if self.body.echo else []
        return [TokenLogprob(*each) for each in after if each.token in request.stop_tokens]

    def _choice(self, index: int, text: str, logprobs: list[TokenLogprob], finish_reason: str | None) -> JSON:
        body, generation = self.body, self.generations[index]
        if self.is_slow and index not in self._offsets:
            prompt = self._prompts[index // body.n] if body.echo else ""
            echoed = prompt if isinstance(prompt, str) else self.model.detokenize(prompt)
            self._offsets[index], text = _Offsets(self.model, echoed), echoed + text
            if generation.completion and generation.completion.prompt_logprobs:
                logprobs = generation.completion.prompt_logprobs + logprobs
        scores = None if body.logprobs is None else self._scores(logprobs, self._offsets[index])
        return {"index": index, "text": text, "logprobs": scores, "finish_reason": finish_reason}

    def _scores(self, logprobs: list[TokenLogprob], offsets: "_Offsets") -> JSON:
        return {
            "tokens": [self._spelling(each.token) for each in logprobs],
            "token_logprobs": [finite(each.logprob) for each in logprobs],
            "top_logprobs": [None if each.logprob is None else self._top(each) for each in logprobs],
            "text_offset": [offsets.advance(each.token) for each in logprobs],
        }

    def _top(self, logprob: TokenLogprob) -> JSON:
        """The likeliest, and the token itself. Of two that are spelt alike, the likelier stays."""
        top: JSON = {}
        for token, value in (*logprob.top, (logprob.token, logprob.logprob)):
            top.setdefault(self._spelling(token), finite(value))
        return top

    def _spelling(self, token: int) -> str:
        data = self.model.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class _Offsets:
    """Where each token starts in a choice's text, which opens with `echoed`."""

    def __init__(self, model: Model, echoed: str) -> None:
        self._model, self._echoed, self._at = model, echoed, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, token: int) -> int:
        start, data = self._at, self._model.token_bytes(token)
        is_echoed = self._echoed.startswith(data.decode(errors="replace"), start)
        # A special token leaves no text, unless the prompt spelt it out.
        if is_echoed or data.isspace() or self._model.detokenize([token]):
            # SentencePiece puts a space before the first word.
            is_added_space = self._echoed and not start and not self._echoed.startswith(" ")
            self._at += len(self._decoder.decode(data.removeprefix(b" ") if is_added_space else data))
        return start
