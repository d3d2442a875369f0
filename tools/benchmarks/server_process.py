"""A server as a child process on loopback, and a client that asks it for a completion."""

import http.client
import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

HOST = "127.0.0.1"
TIMEOUT_SECONDS = 600
"""How long a server may take to start, or to send a chunk."""


@contextmanager
def running_server(command: list[str]) -> Iterator[int]:
    """Start the command with --host and --port, and yield the port once the server is healthy."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    command = [*command, "--host", HOST, "--port", str(port)]
    env = {name: value for name, value in os.environ.items() if name != "DIFFUSION_LFM_API_KEY"}
    deadline = time.monotonic() + TIMEOUT_SECONDS
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log, env=env) as process:
        try:
            while not _is_healthy(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} did not start:\n{log.read()[-2000:].decode(errors='replace')}")
                time.sleep(0.2)
            yield port
        finally:
            process.kill()


def stream_events(port: int, route: str, request: dict[str, Any]) -> Iterator[str]:
    """Yield the JSON of each event of a stream as it arrives. A refusal's body counts as one event."""
    with _connect(port) as connection:
        connection.request("POST", route, json.dumps(request), {"Content-Type": "application/json"})
        for line in connection.getresponse():
            data = line.decode().removeprefix("data: ")
            if data.startswith("{"):
                yield data


def stream_completion(port: int, request: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the chunks of a streamed completion as they arrive. The last one has the usage."""
    request = request | {"stream": True, "stream_options": {"include_usage": True}}
    chunk: dict[str, Any] = {}
    for event in stream_events(port, "/v1/completions", request):
        chunk = json.loads(event)
        if "error" in chunk:
            break
        yield chunk
    if not chunk.get("usage"):
        raise RuntimeError(f"The server's answer ends without its usage: {json.dumps(chunk)[-500:]}")


def complete(port: int, max_tokens: int, prompt: list[int]) -> int:
    """Read one greedy answer to its end, and return its length in tokens as the server counts it."""
    *_, last_chunk = stream_completion(port, {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0})
    return last_chunk["usage"]["completion_tokens"]


def _connect(port: int) -> closing[http.client.HTTPConnection]:
    return closing(http.client.HTTPConnection(HOST, port, timeout=TIMEOUT_SECONDS))


def _is_healthy(port: int) -> bool:
    try:
        with _connect(port) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
    except ConnectionError:  # It does not listen yet.
        return False
