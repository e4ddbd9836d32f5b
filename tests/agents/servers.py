"""The server on a loopback port: on a thread, so that a test can see its engine, or as a command."""

import re
import signal
import subprocess
import threading
import time
from contextlib import closing, contextmanager, nullcontext
from types import SimpleNamespace

import httpx
from openai import OpenAI

from rollout import Engine
from rollout.cli.settings import load_config
from rollout.config import ServeConfig
from rollout.server.launch import create_server, listen
from rollout.server.service import Service
from tests.jobs import ROLLOUT


@contextmanager
def serving(model, *overrides, engine=None):
    """An `engine` that is given stays open."""
    settings = [f"model.path={model}", "device=cpu", "port=0", "model_name=m", "engine.poison_on_wake=true"]
    config = load_config("serve", ServeConfig, [*settings, *overrides])
    opened = nullcontext(engine) if engine else Engine(model, **config.engine_keywords())
    with (
        listen(config) as listener,
        opened as engine,
        closing(Service(engine, config.max_queued_samples)) as service,
    ):
        server, url = create_server(config, service), f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as http:
                client = OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
                yield SimpleNamespace(url=url, engine=engine, service=service, http=http, client=client)
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def command(*overrides, status=-signal.SIGTERM):
    arguments = [*ROLLOUT, "serve", "device=cpu", "port=0", *overrides]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"http://127\.0\.0\.1:\d+", process.stdout.readline())[0]
        finally:
            process.terminate()
    assert process.returncode == status


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
