"""Real servers on loopback, in this process or as the command, and models whose replies follow a script."""

import contextlib
import json
import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from typing import NamedTuple

import anthropic
import numpy as np
import openai
from prometheus_client.parser import text_string_to_metric_families

from tilewright.server import Server, Settings

HELLO = [{"role": "user", "content": "Hello"}]
# The least that each protocol takes.
BODIES = {
    "/v1/chat/completions": {"model": "m", "messages": HELLO, "max_tokens": 4},
    "/v1/completions": {"model": "m", "prompt": "Hello", "max_tokens": 4},
    "/v1/responses": {"model": "m", "input": "Hello", "max_output_tokens": 4},
    "/v1/messages": {"model": "m", "messages": HELLO, "max_tokens": 4},
}
_PATIENCE_SECONDS = 240


def wait_for(condition):
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Answer(NamedTuple):
    status: int
    text: str
    headers: object

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def events(self):
        return [json.loads(line[6:]) for line in self.text.splitlines() if line.startswith("data: {")]


class Client:
    def __init__(self, port):
        self.port, self.address = port, f"127.0.0.1:{port}"

    def openai(self, key="none"):
        direct = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=f"http://{self.address}/v1", api_key=key, max_retries=0, http_client=direct)

    def anthropic(self, key="none"):
        direct = anthropic.DefaultHttpxClient(trust_env=False)
        return anthropic.Anthropic(base_url=f"http://{self.address}", api_key=key, max_retries=0, http_client=direct)

    def begin(self, path, body=None, headers=()):
        """The connection, with the request sent. A body that is an iterator goes in chunks."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=_PATIENCE_SECONDS)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, dict(headers))
        return connection

    def ask(self, path, body=None, headers=()):
        return finish(self.begin(path, body, headers))

    def metric(self, name, **labels):
        samples = (x for family in text_string_to_metric_families(self.ask("/metrics").text) for x in family.samples)
        return sum(x.value for x in samples if x.name == f"tilewright_{name}" and labels.items() <= x.labels.items())


def finish(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        return Answer(response.status, response.read().decode(), response.headers)


@contextlib.contextmanager
def serving(model, **settings):
    with Server(Settings("tiny", port=0, **settings)) as server, ThreadPoolExecutor(1) as thread:
        running, client = thread.submit(server.run, model), Client(server.port)
        try:
            wait_for(lambda: client.ask("/health").status == 200)
            yield client
        finally:
            server.stop()
            running.result(_PATIENCE_SECONDS)


@contextlib.contextmanager
def serve_command(*arguments, **environment):
    """The client also has the `process`."""
    command = sys.executable, "-m", "tilewright", "serve", *map(str, arguments), "--port", "0"
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | environment) as process:
        try:
            line = process.stderr.readline()
            assert line.startswith("Listening"), line + process.stderr.read()
            client = Client(int(re.search(r":(\d+),", line)[1]))
            client.process = process
            while not line.startswith("Ready"):
                line = process.stderr.readline()
                assert line, "the server ended before it was ready"
            wait_for(lambda: client.ask("/health").status == 200)
            yield client
        finally:
            process.kill()


class Puppet:
    """Makes a real model say given text, by a constraint, and holds its steps. It keeps what it was asked."""

    def __init__(self, model, monkeypatch):
        self._model, self._prepare, self._step = model, model.prepare_samples, model.engine.step
        self._script, self._steps = None, None
        self.requests, self.options = [], []
        monkeypatch.setattr(model, "prepare_samples", self._scripted)
        monkeypatch.setattr(model.engine, "step", self._gated)

    def say(self, text, then=1):
        """`then` is the token that follows, or an exception to raise."""
        self._script = [*self._model.tokenize(text)[1:], then]

    def hold(self, steps=0):
        """Only so many more steps are taken, until `release`."""
        self._steps = threading.Semaphore(steps)

    def release(self):
        self._steps = None

    @property
    def prompt(self):
        return b"".join(map(self._model.token_bytes, self.requests[-1].prompt)).decode()

    def _scripted(self, prompts, count, **options):
        for generation in self._prepare(prompts, count, **options):
            if self._script:
                generation.request.constraint = _Script(self._script, self._model.vocab_size)
            self.requests.append(generation.request)
            self.options.append(options)
            yield generation

    def _gated(self):
        while (steps := self._steps) and not steps.acquire(timeout=0.005):
            pass
        return self._step()


class _Script:
    def __init__(self, tokens, vocab_size):
        self._tokens, self._words = list(tokens), -(-vocab_size // 32)

    def allowed(self):
        if isinstance(token := self._tokens[0], Exception):
            raise token
        return np.packbits(np.arange(32 * self._words) == token, bitorder="little").view(np.int32)

    def advance(self, token):
        assert token == self._tokens.pop(0)
