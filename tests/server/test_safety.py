"""What the server refuses, and what one client cannot do to another."""

import asyncio
import json
import signal
import socket
import subprocess
import sys

import pytest
from servers import BODIES, HELLO, Client, Puppet, finish, serve_command, serving, wait_for

from tilewright.server import Server, Settings, app, warm_up
from tilewright.server.access import Access
from tilewright.server.errors import APIError

each_protocol = pytest.mark.parametrize("path", BODIES)
CHAT, RAW, RESPONSES, MESSAGES = BODIES
LONG = BODIES[RAW] | {"max_tokens": 500, "ignore_eos": True}


def refusal(answer, path, status=400):
    """Its message, if it has the protocol's form."""
    assert answer.status == status, answer.text
    assert answer.json.get("type") == ("error" if path == MESSAGES else None) and answer.json["error"]["type"]
    return answer.json["error"]["message"]


def saying(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    ("path", "changes", "words"),
    [
        *((path, {"mirostat": 2}, "'mirostat' is not supported") for path in BODIES),
        *((path, {"temperature": "hot"}, "temperature") for path in BODIES),
        *((path, {"top_p": 2}, "top_p") for path in BODIES),
        *((path, {"model": None}, "model") for path in BODIES),
        (CHAT, {"messages": saying({"type": "image_url", "image_url": {"url": "data:,"}})}, "no images"),
        (RESPONSES, {"input": saying({"type": "input_image", "image_url": "data:,"})}, "no images"),
        (MESSAGES, {"messages": saying({"type": "image", "source": {}})}, "no images"),
        (MESSAGES, {"messages": saying({"type": "tool_result", "content": [{"type": "image"}]})}, "no images"),
        (CHAT, {"messages": [{"role": "user", "content": "a" * 600}]}, "tokens, and the context holds 512"),
        (RAW, {"prompt": [5] * 513}, "513 tokens, and the context holds 512"),
        (CHAT, {"messages": []}, "messages"),
        (MESSAGES, {"messages": saying()}, "messages.0.content is empty"),
        (RESPONSES, {"tools": [{}] * 50_001}, "at most 50000"),
        (CHAT, {"messages": [{"role": "user:</s>", "content": "a"}]}, "messages.0.role"),
        (CHAT, {"modalities": ["audio"]}, 'except as ["text"]'),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "json_schema"),
        (CHAT, {"n": 41}, "the limit is 40"),
        (RAW, {"prompt": ["a"] * 7, "n": 6}, "is 42, and the limit is 40"),
        (RAW, {"prompt": HELLO}, "text, token ids"),
        (RAW, {"prompt": [5, 300]}, "outside the vocabulary"),
        (RAW, {"suffix": "end"}, "'suffix'"),
        (RAW, {"best_of": 2}, "'best_of'"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "'previous_response_id'"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "1"}]}, "item_reference"),
        (RESPONSES, {"tools": [{"type": "function"}]}, "tools.0.name"),
        (MESSAGES, {"max_tokens": None}, "max_tokens"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "'type'"),
    ],
)
def test_a_bad_request_is_told_why(server, path, changes, words):
    assert words in refusal(server.ask(path, BODIES[path] | changes | {"stream": True}), path)


@each_protocol
def test_harmless_fields_are_taken(server, path):
    fields = {"metadata": {"user_id": "u"}} if path == MESSAGES else {"user": "u"}
    assert server.ask(path, BODIES[path] | fields | {"suffix": None, "model": "other"}).json["model"] == "tiny"


@pytest.mark.parametrize("path", [*BODIES, f"{MESSAGES}/count_tokens"])
def test_another_checkpoints_name_is_not_found(server, path):
    protocol = path.removesuffix("/count_tokens")
    assert "'tiny'" in refusal(server.ask(path, BODIES[protocol] | {"model": "owner/other"}), protocol, 404)


def test_scores_count_toward_the_tokens_of_a_request(server, monkeypatch):
    monkeypatch.setattr(app, "MAX_PROMPT_TOKENS", 1000)
    body = BODIES[RAW] | {"prompt": [5] * 100, "max_tokens": 0, "echo": True}
    assert server.ask(RAW, body | {"logprobs": 9}).status == 200
    assert "their scores" in refusal(server.ask(RAW, body | {"logprobs": 10}), RAW)


def test_a_body_counts_until_it_is_answered(alone, monkeypatch):
    monkeypatch.setattr(app, "MAX_PENDING_BYTES", 3000)
    puppet, body = Puppet(alone, monkeypatch), BODIES[RESPONSES] | {"metadata": {"a": "a" * 2000}}
    with serving(alone) as server:
        puppet.hold()
        first = server.begin(RESPONSES, body)
        wait_for(lambda: server.metric("waiting"))
        second = server.begin(RESPONSES, body)
        wait_for(lambda: server.metric("waiting") + server.metric("requests_total") == 2)
        puppet.release()
        assert [finish(first).status, finish(second).status] == [200, 429]


def test_a_setting_that_would_refuse_every_request_stops_the_start(alone, monkeypatch):
    monkeypatch.setitem(alone.defaults, "num_beams", 4)
    with pytest.raises(ValueError, match="num_beams"):
        warm_up(alone)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "not valid JSON"),
        (b"[]", "a JSON object"),
        (b'{"temperature": NaN}', "not valid JSON"),
        (b'{"prompt": "\\ud800"}', "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b"[" * 100_000, "recursion limit"),
        (b"[" + b"[]," * 1_100_000, "2,000,000"),
    ],
    ids=range(7),
)
def test_a_bad_body_is_told_why(server, body, words):
    assert words in refusal(server.ask(RAW, body), RAW)


def test_a_schema_that_fails_in_a_reply_is_the_clients_fault(server):
    endless = {"type": "json_schema", "json_schema": {"schema": {"$ref": "#"}}}
    answer = server.ask(CHAT, BODIES[CHAT] | {"response_format": endless, "reasoning_effort": "none"})
    assert "cannot be enforced" in refusal(answer, CHAT)


def test_a_number_that_cannot_be_sent_back_is_refused(server):
    body = b'{"model": "m", "input": "a", "metadata": {"a": 1e999}}'
    assert "Out of range" in refusal(server.ask(RESPONSES, body), RESPONSES)


@pytest.mark.parametrize("path", [CHAT, MESSAGES])
def test_a_large_body_is_refused(server, path):
    assert "32 MB" in refusal(server.ask(path, b"", {"content-length": "32000001"}), path, 413)
    assert "32 MB" in refusal(server.ask(path, iter([b" " * 10**6] * 33)), path, 413)


def test_a_body_that_stalls_is_dropped(server, monkeypatch):
    monkeypatch.setattr(app, "BODY_SECONDS", 0.01)
    assert "did not arrive" in refusal(server.ask(RAW, b"{", {"content-length": "2"}), RAW, 408)


def test_a_full_queue_refuses_and_recovers(server, puppet):
    puppet.hold()
    first = server.begin(RAW, BODIES[RAW] | {"prompt": ["a"] * 13, "n": 3})
    wait_for(lambda: server.metric("waiting") == 39)
    assert "is full" in refusal(server.ask(RAW, BODIES[RAW] | {"n": 2}), RAW, 429)
    last = server.begin(RAW, BODIES[RAW])
    wait_for(lambda: server.metric("waiting") == 40)
    for path, body in BODIES.items():
        assert "is full" in refusal(answer := server.ask(path, body), path, 429) and answer.headers["retry-after"]
    puppet.release()
    assert (len(finish(first).json["choices"]), finish(last).status) == (39, 200)
    assert server.ask(RAW, BODIES[RAW] | {"n": 40, "max_tokens": 0}).status == 200


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_client_that_leaves_is_aborted(server, model, puppet, is_streamed):
    aborted = server.metric("replies_total", finish_reason="abort")
    puppet.hold(steps=3)
    connection = server.begin(RAW, LONG | {"stream": is_streamed, "n": 2})
    wait_for(lambda: len(puppet.requests) == 2 and len(puppet.requests[0].tokens) == 3)
    assert model.engine.statistics.held_bytes
    connection.close()
    wait_for(lambda: server.metric("replies_total", finish_reason="abort") == aborted + 2)
    puppet.release()
    wait_for(lambda: not model.engine.has_work)
    assert {each.finish_reason for each in puppet.requests} == {"abort"} and len(puppet.requests[0].tokens) == 3
    assert not model.engine.statistics.held_bytes


def test_a_stalled_reader_holds_up_no_other(server, alone, puppet, monkeypatch):
    """Its writes wait, as uvicorn's do when the socket's buffers are full."""
    stream, is_reading, body = app._stream, [], LONG | {"max_tokens": 40, "stream": True}

    async def stalling(exchange, job, send):
        async def send_later(message):
            while not is_reading:
                await asyncio.sleep(0.005)
            await send(message)

        await stream(exchange, job, send_later if exchange.body.max_tokens == 40 else send)

    monkeypatch.setattr(app, "_stream", stalling)
    stalled = server.begin(RAW, body)
    wait_for(lambda: puppet.requests and puppet.requests[0].finish_reason)
    assert server.ask(RAW, body | {"max_tokens": 5}).events[-1]["choices"][0]["finish_reason"] == "length"
    is_reading.append(True)
    texts = [event["choices"][0]["text"] for event in finish(stalled).events]
    assert texts == [alone.generate("Hello", max_tokens=40, ignore_eos=True).text, ""]


def test_a_silent_stream_is_pinged(server, puppet, monkeypatch):
    monkeypatch.setattr(app, "PING_SECONDS", 0.01)
    puppet.hold()
    response = server.begin(RAW, BODIES[RAW] | {"stream": True}).getresponse()
    assert response.readline() == b": ping\n"
    puppet.release()
    assert response.read().endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:1"}, 200),
        ({"host": "[::1]:8000"}, 200),
        ({"host": "page.example"}, 403),
        ({"host": "localhost.page.example:8000"}, 403),
        ({"host": "0.0.0.0:8000"}, 403),
        ({"origin": "https://page.example"}, 403),
        ({"origin": "http://localhost:1"}, 403),
        ({"origin": "null"}, 403),
        ({"sec-fetch-site": "cross-site"}, 403),
    ],
)
def test_a_web_page_is_refused(server, headers, status):
    for path, body in (RAW, BODIES[RAW]), ("/health", None):
        answer = server.ask(path, body, headers)
        assert answer.status == status and "access-control-allow-origin" not in answer.headers


def test_a_key_guards_all_but_health(alone):
    with serving(alone, api_key="open sesame", allowed_hosts=["Proxy.example"]) as server:
        for path, body in [*BODIES.items(), ("/metrics", None), ("/v1/models", None), ("/nothing", None)]:
            for headers in {}, {"authorization": "Bearer open"}, {"x-api-key": "é"}, {"authorization": "open sesame"}:
                assert "API key" in refusal(server.ask(path, body, headers), path, 401)
        assert server.ask("/health", headers={"host": "proxy.example"}).status == 200
        assert server.openai("open sesame").models.list().data and server.anthropic("open sesame").models.list().data


def test_another_address_needs_a_key_or_the_flag():
    """Nothing listens here: the rules are checked on their own."""
    address = "192.0.2.1"
    for settings in {}, {"api_key": ""}, {"api_key": "k", "no_api_key": True}:
        with pytest.raises(ValueError, match=r"key"):
            Access(Settings("m", address, **settings), address)
    keyed = Access(Settings("m", address, api_key="k"), address)
    keyed.check({"host": "any.example", "x-api-key": "k"}, needs_key=True)
    keyless = Access(Settings("m", address, no_api_key=True), address)
    keyless.check({"host": f"{address}:8000"}, needs_key=True)
    with pytest.raises(APIError, match="Host"):
        keyless.check({"host": "page.example"}, needs_key=True)


def test_all_is_503_until_the_model_runs():
    with Server(Settings("tiny", port=0)) as server:
        for path, body in [("/health", None), *BODIES.items()]:
            assert "loading" in refusal(Client(server.port).ask(path, body), path, 503)


def test_a_busy_port_is_found_before_the_model_loads(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        arguments = "serve", "-m", tmp_path / "absent", "--port", str(taken.getsockname()[1])
        done = subprocess.run([sys.executable, "-m", "tilewright", *arguments], capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("error: cannot listen on 127.0.0.1, port ")


def test_the_command_finishes_its_replies_on_sigterm(checkpoint):
    flags = "--model", checkpoint, "--device", "cpu", "--name", "named", "--cache-tokens", 640
    with serve_command(*flags, TILEWRIGHT_API_KEY="k") as server:
        key, body = {"x-api-key": "k"}, LONG | {"prompt": "secret", "stream": True}
        assert [server.ask(RAW, body).status, server.ask(RAW, body | {"n": "secret"}, key).status] == [401, 400]
        response = server.begin(RAW, body, key).getresponse()
        server.process.send_signal(signal.SIGTERM)
        *_, last, done = response.read().decode().strip().split("\n\n")
        last = json.loads(last.removeprefix("data: "))
        assert (last["model"], last["choices"][0]["finish_reason"], done) == ("named", "length", "data: [DONE]")
        assert server.process.wait(60) == 0 and "secret" not in server.process.stderr.read()
