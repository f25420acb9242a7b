"""Calling a server that a test has started."""

import json
import re
import socket
import time
from http.client import HTTPConnection

import openai
import pytest

KEY = {"Authorization": "Bearer secret"}


def client_of(server, key="secret"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


def call(server, path, body=None, headers=KEY):
    connection = HTTPConnection(server.url.removeprefix("http://"), timeout=60)
    body = json.dumps(body) if isinstance(body, dict) else body
    headers = headers | {"Connection": "close"}
    connection.request("GET" if body is None else "POST", path, body, headers)
    return connection.getresponse()


def connect(server, body=None, length=None):
    """A bare socket, on which a completion's `body` is sent. It reads next to nothing."""
    host, port = server.url.removeprefix("http://").split(":")
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(60)
    connection.connect((host, int(port)))
    if body is not None:
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        head = "POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer secret\r\n"
        connection.sendall(f"{head}Content-Length: {length or len(body)}\r\n\r\n".encode() + body)
    return connection


def metric(server, name):
    text = call(server, "/metrics", headers={}).read().decode()
    found = re.search(rf"^lora_graph_{re.escape(name)} (\S+)$", text, re.MULTILINE)
    return float(found[1]) if found else 0


def wait_until(condition):
    for _ in range(2000):
        if condition():
            return
        time.sleep(0.03)
    pytest.fail("It did not happen.")


def wait_until_idle(server):
    wait_until(lambda: not metric(server, "requests_running") + metric(server, "requests_waiting"))


def log_of(server):
    """Stop the server, which must end well, and read its log."""
    server.terminate()
    printed, log = server.communicate(timeout=90)
    assert (server.returncode, printed) == (0, ""), log
    assert [line for line in log.splitlines() if not line.startswith("{")] == []
    return [json.loads(line) for line in log.splitlines()]
