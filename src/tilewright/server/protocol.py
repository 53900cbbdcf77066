"""What the protocols share: reading a body, the steps of a reply, and OpenAI's forms, which three of them use."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Any, ClassVar, Generic, Self, TypeVar

import pydantic
import pydantic_core

from tilewright.llm import Completion, Model, TokenLogprob
from tilewright.llm.text.completion import Delta
from tilewright.llm.text.generation import Generation
from tilewright.llm.text.messages import thinking_variables
from tilewright.server.errors import APIError

JSON = dict[str, Any]
Item = TypeVar("Item")
# A list that is wrong a million times over is refused at the first. Each item takes tens of microseconds to read.
Items = Annotated[list[Item], pydantic.Field(fail_fast=True, max_length=50_000)]

MAX_CHOICES = 256
# Parsing holds the GIL, and a value may take thirty times its bytes.
MAX_VALUES = 2_000_000
# JSON has no -inf, and this is OpenAI's stand-in.
_LEAST_LOGPROB = -9999.0
_OPENAI_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}

dump = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


class Fields(pydantic.BaseModel):
    """An object of a request. A null is a field left out. One that is not declared is refused, unless listed here."""

    model_config = pydantic.ConfigDict(strict=True, allow_inf_nan=False, protected_namespaces=())

    # These cannot change the reply.
    HARMLESS: ClassVar[Collection[str]] = ()
    # These could, and are not supported, but for the values that ask for nothing.
    NEUTRAL: ClassVar[Mapping[str, Collection[Any]]] = {}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            raise ValueError("it must be a JSON object")
        given = {name: value for name, value in values.items() if value is not None}
        declared = {field.alias or name for name, field in cls.model_fields.items()}
        for name in given:
            if name not in declared and name not in cls.HARMLESS and given[name] not in cls.NEUTRAL.get(name, ()):
                neutral = f", except as {dump(next(iter(cls.NEUTRAL[name])))}" if name in cls.NEUTRAL else ""
                raise APIError(400, f"{name[:80]!r} is not supported{neutral}", "unsupported_parameter", name[:80])
        return given

    @classmethod
    def parse(cls, data: bytes) -> Self:
        if sum(map(data.count, b",[{")) > MAX_VALUES:
            raise APIError(400, f"the body is past the limit of {MAX_VALUES:,} commas and opening brackets")
        try:
            # This parser refuses nesting past 200 levels.
            values = pydantic_core.from_json(data, allow_inf_nan=False)
        except ValueError as error:
            raise APIError(400, f"the body is not valid JSON: {error}") from None
        return cls.read(values)

    @classmethod
    def read(cls, values: Any, where: str = "") -> Self:
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            # Of a union's errors, the deepest is from the member that was meant.
            problem = max(error.errors(include_input=False, include_url=False), key=lambda each: len(each["loc"]))
            # A location also names the members of unions, as in "list[str]".
            steps = [step for step in map(str, problem["loc"]) if "[" not in step and step != "str"]
            path = ".".join(filter(None, [where, *steps]))
            message = problem["msg"].removeprefix("Value error, ")
            raise APIError(400, f"{path or 'the body'}: {message}", param=path or None) from None


class Body(Fields):
    model: str
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: JSON | None = None
    ignore_eos: bool | None = None

    def sampling(self) -> JSON:
        options = {name: getattr(self, name) for name in Body.model_fields if name not in ("model", "stream")}
        # Clients written for vLLM turn top-k off with -1.
        return (options | {"top_k": 0}) if self.top_k == -1 else options


Read = TypeVar("Read", bound=Body)


class Exchange(ABC, Generic[Read]):
    """One request and its reply. A stream is `opening`, then `events` and each choice's `ending`, then `closing`.

    Those four run for each token, so they return text and use no pydantic.
    """

    BODY: type[Read]
    ID_PREFIX: ClassVar[str]

    def __init__(self, data: bytes, model: Model, name: str) -> None:
        self.body, self.model = self.BODY.parse(data), model
        self.name, self.adapter = choose_model(self.body.model, name, model)
        self.id, self.created = new_id(self.ID_PREFIX), int(time.time())
        self.generations: list[Generation] = []
        # Logprobs take long enough to write that another thread does it.
        self.is_slow = False

    @property
    def choices(self) -> int:
        return 1

    @property
    def completions(self) -> list[Completion]:
        return [generation.completion for generation in self.generations if generation.completion]

    @abstractmethod
    def prepare(self) -> Iterator[Generation]:
        """One for each of the `choices`."""

    @abstractmethod
    def whole(self) -> JSON:
        """The reply, if it is not streamed."""

    def opening(self) -> str:
        return ""

    @abstractmethod
    def events(self, index: int, delta: Delta) -> str: ...

    @abstractmethod
    def ending(self, index: int, completion: Completion) -> str: ...

    def closing(self) -> str:
        return "data: [DONE]\n\n"

    def error_events(self, error: APIError) -> str:
        """The end of a stream that failed."""
        return f"data: {dump(self.error_body(error))}\n\ndata: [DONE]\n\n"

    @staticmethod
    def error_body(error: APIError) -> JSON:
        kind = "server_error" if error.status >= 500 else _OPENAI_ERROR_TYPES.get(error.status, "invalid_request_error")
        return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


class StreamOptions(Fields):
    HARMLESS = ("include_obfuscation", "continuous_usage_stats")

    include_usage: bool = False


class ChoicesBody(Body):
    n: Annotated[int, pydantic.Field(ge=1, le=MAX_CHOICES)] = 1
    stop: str | Items[str] | None = None
    stream_options: StreamOptions = StreamOptions()


Choices = TypeVar("Choices", bound=ChoicesBody)


class ChoicesExchange(Exchange[Choices]):
    """The older OpenAI protocols, whose replies are lists of choices: `n` for each prompt."""

    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, data: bytes, model: Model, name: str) -> None:
        super().__init__(data, model, name)
        usage = {"usage": None} if self.body.stream_options.include_usage else {}
        self._chunk_head = "data: " + dump(self._envelope(self.CHUNK_OBJECT) | usage)[:-1]

    @property
    def choices(self) -> int:
        return self.body.n

    @abstractmethod
    def choice(self, index: int, completion: Completion) -> JSON: ...

    def samples(self, prompts: list[Any], **options: Any) -> Iterator[Generation]:
        options |= self.body.sampling()
        return self.model.prepare_samples(prompts, self.body.n, stop=self.body.stop, adapter=self.adapter, **options)

    def chunk(self, choice: str) -> str:
        return f'{self._chunk_head},"choices":[{choice}]}}\n\n'

    def whole(self) -> JSON:
        choices = [self.choice(index, completion) for index, completion in enumerate(self.completions)]
        return self._envelope(self.OBJECT) | {"choices": choices, "usage": self._usage()}

    def closing(self) -> str:
        if not self.body.stream_options.include_usage:
            return super().closing()
        last = self._envelope(self.CHUNK_OBJECT) | {"choices": [], "usage": self._usage()}
        return f"data: {dump(last)}\n\n{super().closing()}"

    def _envelope(self, kind: str) -> JSON:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.name}

    def _usage(self) -> JSON:
        firsts = self.completions[:: self.body.n]
        prompt, made = sum(each.prompt_tokens for each in firsts), sum(len(each.tokens) for each in self.completions)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": made,
            "total_tokens": prompt + made,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in firsts)},
        }


def model_names(served: str, model: Model) -> list[str]:
    """The model's own, then its adapters'. One that was loaded with the model is part of it."""
    return [served, *(name for name in model.adapters if name != model.default_adapter)]


def choose_model(asked: str, served: str, model: Model) -> tuple[str, str | None]:
    """The name for the reply, and any adapter.

    Agents ask for names of their own, which get the only model. But a name with a slash means a checkpoint, and among
    adapters any name may be a misspelt one, so nothing stands in for those.
    """
    names = model_names(served, model)
    if asked in names[1:]:
        return asked, asked
    if asked != served and ("/" in asked or names[1:]):
        raise unknown_model(asked, names)
    return served, None


def unknown_model(asked: str, names: list[str]) -> APIError:
    listed = ", ".join(map(repr, names))
    known = f"there are {listed}" if names[1:] else f"the only one is {listed}, and --name changes that name"
    return APIError(404, f"there is no model {asked[:200]!r}: {known}", "model_not_found", "model")


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def named_event(kind: str, fields: JSON) -> str:
    return f"event: {kind}\ndata: {dump({'type': kind, **fields})}\n\n"


def finite(logprob: float | None) -> float | None:
    return logprob if logprob is None or logprob > _LEAST_LOGPROB else _LEAST_LOGPROB


def token_logprobs(model: Model, logprobs: list[TokenLogprob]) -> list[JSON]:
    def entry(token: int, logprob: float | None) -> JSON:
        data = model.token_bytes(token)
        return {"token": data.decode(errors="replace"), "logprob": finite(logprob), "bytes": list(data)}

    return [entry(each.token, each.logprob) | {"top_logprobs": [entry(*top) for top in each.top]} for each in logprobs]


def part_texts(content: Any, where: str, kinds: Collection[str] = ("text",)) -> list[str]:
    """Of a string, or of a list of parts of these `kinds`. Nothing that a part points to is ever opened."""
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list):
        raise APIError(400, f"{where} must be text or a list of parts", param=where)
    texts = []
    for index, part in enumerate(content):
        at = f"{where}.{index}"
        if (kind := field(part, "type", str, at)) not in kinds:
            problem = f"{at} is of type {kind[:80]!r}, and this server takes only text: no images, audio or files"
            raise APIError(400, problem, "unsupported_content", at)
        texts.append(field(part, "refusal" if kind == "refusal" else "text", str, at))
    return texts


def field(values: Any, name: str, kind: type[Item], where: str) -> Item:
    if not isinstance(values, dict) or not isinstance(values.get(name), kind):
        what = "a string" if kind is str else "an object"
        raise APIError(400, f"{where} must be an object with {what} as its {name!r}", param=where)
    return values[name]


def reasoning_variables(effort: str | None) -> JSON:
    """Templates know the switch by one of two names, and a few take an effort."""
    if effort is None:
        return {}
    return thinking_variables(effort != "none") | ({} if effort == "none" else {"reasoning_effort": effort})


def joined_texts(messages: list[JSON]) -> list[JSON]:
    """Of messages that were gathered in pieces. To add each piece as it came would take quadratic time."""
    for message in messages:
        for key in "content", "reasoning_content":
            if isinstance(message.get(key), list):
                message[key] = "\n\n".join(filter(None, message[key]))
    return messages


def function_tool(name: str, description: str | None, parameters: JSON | None, strict: bool = False) -> JSON:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def function_call(call_id: str, name: str, arguments: str | JSON) -> JSON:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def dump_arguments(arguments: JSON) -> str:
    return json.dumps(arguments, ensure_ascii=False)
