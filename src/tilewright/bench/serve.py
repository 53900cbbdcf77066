"""Times the server: over HTTP on loopback, streamed to clients in other processes, beside the same work in this one."""

import contextlib
import gc
import itertools
import json
import os
import statistics
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from tilewright.bench.chat_checkpoint import write_chat_checkpoint
from tilewright.bench.memory import held_bytes
from tilewright.bench.models import LLAMA_1B, LLAMA_8B, SMALL_LLAMA, RandomModel
from tilewright.bench.random_weights import build
from tilewright.bench.results import Limits, Result, Timing
from tilewright.errors import UnsupportedError
from tilewright.llm import Model, load
from tilewright.llm.text.tokenizer import Tokenizer
from tilewright.runtime.device import Device

__all__ = ["JOBS", "NAME", "measure"]

NAME = "serve"

_Call = dict[str, Any]
_CLIENTS = Path(__file__).with_name("serve_clients.py")
# With a tied head, random weights repeat the last token whatever came before it.
_SMALL = SMALL_LLAMA._replace(
    config={**SMALL_LLAMA.config, "max_position_embeddings": 1024, "tie_word_embeddings": False}
)
_Q4_K = LLAMA_1B._replace(quantize="q4_k")
_FP8 = LLAMA_8B._replace(quantize="fp8")
# Where the two likeliest tokens are closer than this, a batch's rounding may rightly choose the other.
_LEAST_MARGIN = 1e-4
_LONG_REPLY = 200
# It is never seeded again, so that no row finds another's prompts in the cache.
_RNG = np.random.default_rng(0)
_kept: dict[object, Model] = {}
_warm: set[Model] = set()


class Job(NamedTuple):
    name: str
    run: Callable[["Job", Device, Result], Timing]
    model: RandomModel
    prompt_tokens: int
    new_tokens: int
    clients: int = 1
    # For each client.
    requests: int = 1


class _Outcome(NamedTuple):
    sent: float
    # When each piece of text came.
    times: list[float]
    text: str
    # None if the client left.
    usage: Any

    @property
    def cached_tokens(self) -> int:
        return int(self.usage["prompt_tokens_details"]["cached_tokens"])


def measure(job: Job, device: Device, baseline_device: Device | None, limits: Limits) -> Result:
    result, start = Result(NAME, job.name, None), time.perf_counter()
    result.time_ours(partial(job.run, job, device, result))
    # The report names ours first, and the baselines were measured before it.
    result.timings = dict(reversed(result.timings.items()))
    result.notes["this row took"] = f"{time.perf_counter() - start:.0f} s"
    return result


def _decode(job: Job, device: Device, result: Result) -> Timing:
    """From the request to its last token. The first chunk is no start, since it may hold any number of tokens."""
    model, result.tokens = _model(job.model, device), job.new_tokens
    generate = partial(model.generate, max_tokens=job.new_tokens, ignore_eos=True)
    seconds = [_seconds(partial(generate, _prompt(job))) for _ in range(job.requests)]
    result.timings["in this process"] = Timing(statistics.median(seconds[1:]))
    with _serving(model) as send:
        (outcomes,) = send([[_call(_prompt(job), job.new_tokens) for _ in range(job.requests)]])
    _require_whole(outcomes, job)
    return Timing(statistics.median(each.times[-1] - each.sent for each in outcomes[1:]))


def _prefill(job: Job, device: Device, result: Result) -> Timing:
    """Of token ids, as in `bench prefill`."""
    model = _model(job.model, device)
    seconds = [_seconds(partial(model.generate, _ids(job), max_tokens=1)) for _ in range(job.requests)]
    result.timings["in this process"] = Timing(statistics.median(seconds[2:]))
    with _serving(model) as send:
        (outcomes,) = send([[_call(_ids(job), 1) for _ in range(job.requests)]])
    _require_whole(outcomes, job)
    return Timing(statistics.median(each.times[0] - each.sent for each in outcomes[2:]))


def _throughput(job: Job, device: Device, result: Result) -> Timing:
    """From the first request to the last token, prefill included. Each side has fresh prompts of the same length."""
    model, count = _warm_model(job.model, device, result), job.clients * job.requests
    result.tokens = count * job.new_tokens
    batch = partial(model.generate_batch, max_tokens=job.new_tokens, ignore_eos=True, batch_size=job.clients)
    batch([_prompt(job) for _ in range(job.clients)])
    result.timings["generate_batch"] = Timing(_seconds(partial(batch, [_prompt(job) for _ in range(count)])))
    with _serving(model) as send:
        clients = [[_call(_prompt(job), job.new_tokens) for _ in range(job.requests)] for _ in range(job.clients)]
        outcomes = list(itertools.chain(*send(clients)))
    _require_whole(outcomes, job)
    firsts = [each.times[0] - each.sent for each in outcomes]
    gaps = np.concatenate([np.diff(each.times) for each in outcomes])
    result.notes["to the first token"] = _percentiles(firsts)
    result.notes["tokens in a chunk"] = f"{result.tokens / (len(gaps) + count):.1f}"
    if len(gaps):
        result.notes["between chunks"] = _percentiles(gaps)
    return Timing(max(each.times[-1] for each in outcomes) - min(each.sent for each in outcomes))


def _long_prompt(job: Job, device: Device, result: Result) -> Timing:
    """The longest that any stream waits for its next chunk, between the long prompt's arrival and its first token."""
    model, waits, usual = _warm_model(job.model, device, result), [], []
    with _serving(model) as send:
        for _ in range(job.requests):
            streams = [[_call(_prompt(job, 128), job.new_tokens)] for _ in range(job.clients)]
            *outcomes, long = itertools.chain(
                *send([*streams, [_call(_prompt(job), 1) | {"after": 4 * job.clients}]], processes=1)
            )
            _require_whole([long], job)
            if any(each.times[-1] < long.times[0] for each in outcomes):
                raise AssertionError("a stream ended before the long prompt had been read")
            gaps = [pair for each in outcomes for pair in itertools.pairwise(each.times)]
            waits.append(max(end - start for start, end in gaps if end > long.sent and start < long.times[0]))
            usual += [end - start for start, end in gaps]
    result.timings["its whole prefill"] = Timing(_seconds(partial(model.generate, _prompt(job), max_tokens=1)))
    result.notes["each time"] = ", ".join(f"{each * 1e3:,.1f}" for each in waits) + " ms"
    result.notes["all waits"] = _percentiles(usual)
    return Timing(max(waits))


def _cached_prompt(job: Job, device: Device, result: Result) -> Timing:
    """Pairs of prompts that differ only in their last 64 tokens."""
    model, shared = _warm_model(job.model, device, result), job.prompt_tokens - 64
    starts = [_prompt(job, shared) for _ in range(job.requests)]
    with _serving(model) as send:
        (outcomes,) = send([[_call(start + _prompt(job, 64), 1) for start in starts for _ in range(2)]])
    _require_whole(outcomes[::2], job)
    if any(each.cached_tokens != shared for each in outcomes[1::2]):
        raise AssertionError(f"the second of a pair did not find {shared} tokens in the cache")
    seconds = [each.times[0] - each.sent for each in outcomes]
    result.timings["with none cached"] = Timing(statistics.median(seconds[::2]))
    return Timing(statistics.median(seconds[1::2]))


def _soak(job: Job, device: Device, result: Result) -> Timing:
    """In float32, so that each reply must equal its solo run. The KV cache has two pages for each client."""
    _forget_model()
    with tempfile.TemporaryDirectory() as folder:
        write_chat_checkpoint(job.model, Path(folder))
        model = load(folder, device=device.info.name, dtype="float32")
    model.engine.reserve(128 * job.clients)
    rng, total = np.random.default_rng(0), job.clients * job.requests
    short = _solo_runs(model, rng, max(total // 40, 4), job.prompt_tokens, range(1, job.new_tokens + 1))
    long = _solo_runs(model, rng, max(total // 1000, 2), 30, range(_LONG_REPLY, _LONG_REPLY + 1))
    memory, seconds, left, preemptions = [], 0.0, 0, model.engine.statistics.preemptions
    with _serving(model) as send:
        for _ in range(5):
            # Long replies all start together, and outgrow the pool.
            plans = [_draws(rng, long, 1) + _draws(rng, short, job.requests // 5 - 1) for _ in range(job.clients)]
            start = time.perf_counter()
            outcomes = send([[call for call, _ in plan] for plan in plans])
            seconds += time.perf_counter() - start
            for (call, text), outcome in zip(itertools.chain(*plans), itertools.chain(*outcomes), strict=True):
                is_whole = outcome.text == text and outcome.usage is not None
                if not (text.startswith(outcome.text) if "leave" in call else is_whole):
                    raise AssertionError(f"a reply was {outcome.text!r}, and alone it was {text!r}")
                left += "leave" in call
            memory.append(held_bytes(device))
    if (after := model.engine.statistics).held_bytes or after.running or after.waiting:
        raise AssertionError(f"with no client left, the engine still has {after}")
    result.notes["replies"] = (
        f"{total - left:,} equal to their solo runs, and {left:,} abandoned, each right so far; "
        f"{len(short) + len(long)} different requests; {after.preemptions - preemptions:,} preemptions"
    )
    for place in memory[0]:
        result.notes[f"{place}, by fifths"] = ", ".join(f"{each[place] / 1e6:,.0f}" for each in memory) + " MB"
    return Timing(seconds)


def _solo_runs(
    model: Model, rng: np.random.Generator, count: int, longest: int, replies: range
) -> list[tuple[_Call, str]]:
    """Chats and raw prompts in turn, with the text that each gets alone."""
    runs: list[tuple[_Call, str]] = []
    while len(runs) < count:
        prompt: Any = rng.integers(300, model.vocab_size, rng.integers(1, longest)).tolist()
        if len(runs) % 2:
            prompt = [{"role": "user", "content": model.detokenize(prompt)[:longest]}]
        alone = model.generate(prompt, max_tokens=int(rng.choice(replies)), ignore_eos=True, logprobs=2)
        if all(each.top[0][1] - each.top[1][1] > _LEAST_MARGIN for each in alone.logprobs or ()):
            runs.append((_call(prompt, len(alone.tokens)), alone.text))
    return runs


def _draws(rng: np.random.Generator, runs: list[tuple[_Call, str]], count: int) -> list[tuple[_Call, str]]:
    """A fifth of them hang up, after a chunk or two or before any."""
    drawn = (runs[index] for index in rng.integers(len(runs), size=count))
    return [(call | {"leave": int(rng.integers(3))} if rng.random() < 0.2 else call, text) for call, text in drawn]


def _model(shape: RandomModel, device: Device) -> Model:
    """It is kept for the next row."""
    if (key := (shape.name, shape.quantize, device.info.name)) not in _kept:
        if not (shape.is_written or device.info.is_gpu):
            raise UnsupportedError("a model of this size is timed only on a GPU")
        _forget_model()
        _kept[key] = build(shape, device.info.name, _tokenizer(shape.config["vocab_size"]))
        # Or the KV cache would grow during whichever contender comes first.
        _kept[key].engine.reserve()
    return _kept[key]


def _warm_model(shape: RandomModel, device: Device, result: Result) -> Model:
    """As `tilewright serve` has it when it is ready. A row of one sequence warms what it needs by itself."""
    from tilewright.server import warm_up

    if (model := _model(shape, device)) not in _warm:
        result.notes["warm-up"] = f"{_seconds(partial(warm_up, model)):.1f} s"
        _warm.add(model)
    return model


def _forget_model() -> None:
    _kept.clear()
    _warm.clear()
    gc.collect()


def _word(token: int) -> str:
    return "".join(string.ascii_lowercase[token // 26**place % 26] for place in range(4))


def _tokenizer(size: int) -> Tokenizer:
    """Each token is a word, so that a prompt's length is exact, and whatever random weights say is sent at once."""
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"Ġ{_word(token)}": token for token in range(size)}, "Ġaaaa")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return Tokenizer(core, None, {})


def _ids(job: Job, length: int | None = None) -> list[int]:
    return list(_RNG.integers(job.model.config["vocab_size"], size=length or job.prompt_tokens).tolist())


def _prompt(job: Job, length: int | None = None) -> str:
    return "".join(f" {_word(token)}" for token in _ids(job, length))


def _call(prompt: Any, max_tokens: int) -> _Call:
    is_chat = isinstance(prompt[0], dict)
    body = {"model": "bench", "messages" if is_chat else "prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    return {"path": "/v1/chat/completions" if is_chat else "/v1/completions", "body": body | streamed}


@contextlib.contextmanager
def _serving(model: Model) -> Iterator[Callable[..., list[list[_Outcome]]]]:
    from tilewright.server import Server, Settings

    gc.freeze()
    with Server(Settings("bench", port=0)) as server, ThreadPoolExecutor(1) as thread:
        running = thread.submit(server.run, model)
        try:
            yield partial(_send, server.port)
        finally:
            server.stop()
            gc.unfreeze()
            running.result()


def _send(port: int, clients: list[list[_Call]], processes: int | None = None) -> list[list[_Outcome]]:
    """Each client's outcomes. This thread only waits meanwhile."""
    count = min(processes or max((os.cpu_count() or 1) // 2, 1), 8, len(clients))
    outcomes: list[Any] = [None] * len(clients)
    with contextlib.ExitStack() as stack:
        workers: list[Any] = []
        for _ in range(count):
            pipe = subprocess.PIPE
            worker = subprocess.Popen([sys.executable, "-I", "-S", _CLIENTS], stdin=pipe, stdout=pipe, text=True)
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        for index, worker in enumerate(workers):
            print(json.dumps([port, clients[index::count]]), file=worker.stdin, flush=True)
        for worker in workers:
            worker.stdout.readline()
        for worker in workers:
            print(file=worker.stdin, flush=True)
        lines = [worker.stdout.readline() for worker in workers]
    if not all(lines):
        raise RuntimeError("a process of clients failed")
    for index, line in enumerate(lines):
        outcomes[index::count] = [[_Outcome(**each) for each in client] for client in json.loads(line)]
    return outcomes


def _require_whole(outcomes: list[_Outcome], job: Job) -> None:
    made = 1 if job.run is _long_prompt else job.new_tokens
    for each in outcomes:
        found = each.usage["prompt_tokens"], each.cached_tokens, len(each.text.split())
        if found != (job.prompt_tokens, 0, made):
            raise AssertionError(f"a request had {found} tokens in its prompt, cached, and in its reply")


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _percentiles(seconds: Any) -> str:
    median, high = np.percentile(seconds, (50, 99)) * 1e3
    return f"median {median:,.1f} ms, 99th percentile {high:,.1f} ms"


JOBS = [
    Job("one sequence, 128 tokens in and 256 out: Llama 1B in Q4_K", _decode, _Q4_K, 128, 256, requests=6),
    Job("one sequence, 128 tokens in and 256 out: Llama 1B in bfloat16", _decode, LLAMA_1B, 128, 256, requests=6),
    Job("one sequence, first token of 2,048: Llama 1B", _prefill, LLAMA_1B, 2048, 1, requests=12),
    Job("256 clients, 128 tokens in and 128 out: Llama 8B", _throughput, LLAMA_8B, 128, 128, clients=256, requests=3),
    Job("longest wait of 16 streams, as 8,192 tokens arrive: Llama 8B", _long_prompt, LLAMA_8B, 8192, 128, 16, 3),
    Job("first token with 4,096 cached: Llama 8B", _cached_prompt, LLAMA_8B, 4096 + 64, 1, requests=5),
    Job("256 clients, 128 tokens in and 128 out: Llama 8B in fp8", _throughput, _FP8, 128, 128, 256, 3),
    Job("10,000 requests, a fifth abandoned, in a small pool", _soak, _SMALL, 200, 24, clients=100, requests=100),
]
