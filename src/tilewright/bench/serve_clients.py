"""The clients of `bench serve`. This file runs as a program of its own, and needs only the standard library.

It reads a line of JSON, `[port, clients]`, says that it is ready, and starts at the next line. Each client is a thread
that makes its calls in turn. Then it writes a line with every call's outcome. Times are by `time.perf_counter`, whose
clock all processes share.
"""

import gc
import http.client
import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_PATIENCE_SECONDS = 600


def _make(call: dict[str, Any], connection: http.client.HTTPConnection, progress: threading.Semaphore) -> Any:
    """It waits for `after` of the others' chunks, and hangs up after `leave` of its own, if the call has those."""
    for _ in range(call.get("after", 0)):
        progress.acquire(timeout=_PATIENCE_SECONDS)
    body, sent = json.dumps(call["body"]).encode(), time.perf_counter()
    connection.request("POST", call["path"], body, {"content-type": "application/json"})
    response, lines = connection.getresponse(), list[tuple[float, bytes]]()
    if response.status != 200:
        raise RuntimeError(f"the server answered {response.status}: {response.read().decode()}")
    while len(lines) != call.get("leave") and (line := response.readline()):
        if line.startswith(b"data: {"):
            lines.append((time.perf_counter(), line))
            progress.release()
    if len(lines) == call.get("leave"):
        response.close()
        connection.close()
    return sent, lines


def _outcome(sent: float, lines: list[tuple[float, bytes]]) -> dict[str, Any]:
    """Parsed once every client has ended, so that it takes no time from any."""
    outcome: dict[str, Any] = {"sent": sent, "times": [], "text": "", "usage": None}
    for arrived, line in lines:
        chunk = json.loads(line.removeprefix(b"data: "))
        if "error" in chunk:
            raise RuntimeError(f"a stream failed: {chunk['error']['message']}")
        outcome["usage"] = chunk.get("usage")
        for choice in chunk["choices"]:
            if text := choice.get("text") or choice.get("delta", {}).get("content"):
                outcome["times"].append(arrived)
                outcome["text"] += text
    return outcome


def _main() -> None:
    gc.disable()
    port, clients = json.loads(sys.stdin.readline())
    start, progress = threading.Event(), threading.Semaphore(0)

    def run(calls: list[Any]) -> list[Any]:
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=_PATIENCE_SECONDS)
        start.wait()
        return [_make(call, connection, progress) for call in calls]

    with ThreadPoolExecutor(len(clients)) as threads:
        results = threads.map(run, clients)
        print("ready", flush=True)
        sys.stdin.readline()
        start.set()
    print(json.dumps([[_outcome(*each) for each in client] for client in results]))


if __name__ == "__main__":
    _main()
