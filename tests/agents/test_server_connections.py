"""Connections are bounded in number and in time, and requests wait for an update."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import pytest

from rollout.cli.settings import load_config
from rollout.config import ServeConfig
from rollout.server.launch import listen
from tests.agents.servers import serving, wait_until

HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
COMPLETION = {"prompt": "hi", "max_tokens": 4, "seed": 1}


@pytest.fixture(scope="module")
def folder(tiny):
    return tiny("qwen3", tokenizer=True)


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "client_timeout_seconds=0.5", "engine.kv_cache_tokens=1024") as running:
        yield running


def connect(server):
    return socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=20)


def rest_of(client):
    """Returns once the server has ended the connection."""
    received = b""
    with suppress(ConnectionResetError):
        while data := client.recv(4096):
            received += data
    return received


@pytest.mark.parametrize("sent", [b"", b"\r\n", HEALTH[:-2], HEALTH + b"GET /he"])
def test_a_client_that_sends_no_whole_request_is_dropped(server, sent):
    with connect(server) as client:
        client.sendall(sent)
        assert rest_of(client).count(b"200 OK") == sent.count(HEALTH)


@pytest.mark.parametrize(
    "opening",
    [b"GET /health HTTP/1.1\r\nA: ", HEALTH.replace(b"\r\n\r\n", b"\r\nContent-Length: 9999\r\n\r\n")],
)
def test_so_is_one_that_trickles_a_head_or_a_body_that_nobody_reads(server, opening):
    with connect(server) as client, pytest.raises(ConnectionError):
        client.sendall(opening)
        for _ in range(200):
            client.sendall(b"a")
            time.sleep(0.1)


def test_small_writes_are_not_delayed():
    with (
        listen(load_config("serve", ServeConfig, ["port=0"])) as listener,
        socket.create_connection(listener.getsockname()),
        listener.accept()[0] as accepted,
    ):
        assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_past_the_limit_idle_connections_give_way_and_busy_ones_do_not(folder):
    with serving(folder, "max_connections=3", "engine.kv_cache_tokens=1024") as server, ExitStack() as stack:
        silent = [stack.enter_context(connect(server)) for _ in range(8)]
        assert httpx.get(f"{server.url}/health", trust_env=False).is_success
        assert [rest_of(client) for client in silent[:6]] == [b""] * 6
        head = b"POST /sleep HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\nExpect: 100-continue\r\n\r\n"
        for _ in range(3):
            (busy := stack.enter_context(connect(server))).sendall(head)
            assert b"100 Continue" in busy.recv(4096)
        with connect(server) as late:
            refusal = rest_of(late)
        assert refusal.startswith(b"HTTP/1.1 503") and b"Retry-After" in refusal
        assert b"max_connections" in refusal


@pytest.mark.parametrize("stream", [False, True])
def test_requests_wait_for_an_update_however_long_it_takes(server, folder, monkeypatch, stream):
    begun, may_end, update = threading.Event(), threading.Event(), server.engine.update_weights

    def held_update(tensors):
        begun.set()
        may_end.wait(60)
        return update(tensors)

    monkeypatch.setattr(server.engine, "update_weights", held_update)
    with ThreadPoolExecutor() as pool:
        updating = pool.submit(server.http.post, "/update_weights", json={"path": str(folder)})
        assert begun.wait(60)
        waiting = pool.submit(server.http.post, "/v1/completions", json=COMPLETION | {"stream": stream})
        with pytest.raises(httpx.ReadTimeout):  # longer than client_timeout_seconds
            server.http.post("/v1/completions", json=COMPLETION | {"n": 5}, timeout=0.8)
        wait_until(lambda: server.service.queued_samples == 1)
        may_end.set()
    assert updating.result().is_success
    assert waiting.result().is_success and '"finish_reason": "length"' in waiting.result().text


def test_a_sleeping_engine_says_when_to_try_again(server):
    server.http.post("/sleep")
    response = server.http.post("/v1/completions", json=COMPLETION)
    server.http.post("/wake_up")
    assert (response.status_code, response.headers["retry-after"]) == (503, "2")
