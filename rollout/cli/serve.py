"""`rollout serve`: starts the engine and serves it."""

import gc
from contextlib import closing, nullcontext
from dataclasses import replace

from rollout.config import ServeConfig
from rollout.controller.pinned_models import PinnedModels
from rollout.controller.stopping import StopSignals
from rollout.server.launch import create_server, listen
from rollout.server.service import Service
from rollout.tracking.terminal import printable
from rollout.workers.standalone import open_engine


def serve(config: ServeConfig) -> None:
    with (
        StopSignals() if config.workers > 1 else nullcontext(),  # so that Ray's processes are ended first
        listen(config) as listener,
    ):
        # Requests name the model as the user did, without its commit.
        config = PinnedModels().pin(replace(config, model_name=config.model_name or config.model.path))
        with open_engine(config) as engine, closing(Service(engine, config.max_queued_samples)) as service:
            server = create_server(config, service)
            host, port = listener.getsockname()[:2]
            address = f"[{host}]" if ":" in host else host
            print(printable(f"Serving {config.model_name} at http://{address}:{port}"), flush=True)
            gc.freeze()  # a full collection over torch and transformers would hold up every request
            server.run([listener])
