"""The actor that holds an engine for veRL. Its method names are the ones that veRL calls."""

import asyncio
import itertools
from collections.abc import Callable, Sequence
from typing import Any, cast

from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.replica import TokenOutput

from rollout import Engine
from rollout.cluster.rendezvous import GroupMember, Rendezvous
from rollout.engine.inspection import layout_of
from rollout.engine.requests import derive_key
from rollout.engine.sizing import choose_device
from rollout.engine.threaded import EngineThread
from rollout.guard import require_same_weights
from rollout.weights.layout import Layout
from rollout.weights.transport import BucketHandle, Piece, WeightReceiver
from trainer_adapters.shared.engines import require_sound, start_engine
from trainer_adapters.shared.support import refuse_unsupported
from trainer_adapters.verl import settings
from trainer_adapters.verl.mirror import MirroredEngine


class Server(GroupMember):
    async def start(
        self,
        config: Any,
        model_config: Any,
        rank: int,
        place: int = 0,
        servers: Sequence[Any] = (),
        rendezvous: Rendezvous | None = None,
    ) -> None:
        """Apart from the constructor, so that a refusal reaches the user whole.

        `rank` is the replica's, and `place` is this server's among the replica's `servers`.
        """
        model = omega_conf_to_dataclass(model_config)
        settings.check(config, model)
        keywords = settings.engine_keywords(config, model.hf_config.get_text_config().max_position_embeddings)
        if rendezvous:
            device = choose_device(keywords.get("device", "auto"))
            keywords["tensor_parallel_group"] = self.join_group(rendezvous, place, len(servers), device)
        self._own = start_engine(model.hf_config, model.generation_config, model.tokenizer, keywords)
        is_leader = rendezvous and place == 0
        self.engine = cast(Engine, MirroredEngine(self._own, list(servers[1:]))) if is_leader else self._own
        self._thread = EngineThread(self.engine)
        self._config = config
        self._rank = rank
        self._request_numbers = itertools.count()
        self._sent_checksums: dict[str, int] = {}
        self._accepting = asyncio.Event()
        self._accepting.set()
        self._rejecting = False

    async def generate(
        self, request_id: str, prompt_ids: list[int], sampling_params: dict[str, Any], **extras: Any
    ) -> Any:
        refuse_unsupported({f"requests without {name}": not value for name, value in extras.items()})
        while not self._accepting.is_set():
            if self._rejecting:
                return self._output([], [] if sampling_params.get("logprobs") else None, [], "aborted")
            await self._accepting.wait()
        # Requests come in no fixed order, so a number, not the prompt, keeps their samples apart.
        seed = derive_key(
            self._config.seed, self._rank, self.engine.weight_version, next(self._request_numbers)
        )
        params = settings.request_params(self._config, sampling_params, len(prompt_ids), seed)
        group = await asyncio.wrap_future(self._thread.generate(prompt_ids, params))
        sample = require_sound(group.samples[0])
        logprobs = sample.logprobs if sampling_params.get("logprobs") else None
        reason = "aborted" if sample.finish_reason == "abort" else "completed"
        return self._output(sample.token_ids, logprobs, sample.weight_versions, reason)

    async def abort_all_requests(self, reject_request: bool = False) -> dict[str, int]:
        """Until `resume_generation`, new requests wait, or with `reject_request` come back aborted."""
        self._accepting.clear()
        self._rejecting = reject_request
        return {"aborted_count": await asyncio.wrap_future(self._thread.abort())}

    async def resume_generation(self) -> None:
        self._accepting.set()

    async def sleep(self) -> None:
        if self._config.free_cache_engine:
            await self._call(lambda: self.engine.sleep(settings.own_option(self._config, "sleep_level")))

    async def follow(self, name: str, arguments: tuple[Any, ...]) -> None:
        await self._call(lambda: getattr(self._own, name)(*arguments))
        if name == "wake_up":
            await self._call(self._verify_weights)

    async def wake_up(self, tags: Any = None, alone: bool = False) -> None:
        """A trainer wakes its own server `alone`, since only it knows when its GPU has room."""

        def wake() -> None:
            (self._own if alone else self.engine).wake_up(tags)
            self._verify_weights()

        await self._call(wake)

    async def clear_kv_cache(self) -> None:
        await self._call(self.engine.reset_prefix_cache)

    async def release_kv_cache(self) -> None:
        await self.sleep()
        await self.wake_up(["weights"])

    async def resume_kv_cache(self) -> None:
        await self.wake_up(["kv_cache"])

    async def start_profile(self, **_: Any) -> None:
        """The engine has no profiler for veRL, as the replica has warned."""

    async def stop_profile(self) -> None:
        """None can have been started."""

    async def describe(self) -> tuple[Layout, str]:
        return layout_of(self._own), self.engine.device.type

    async def open_buckets(self, handle: BucketHandle) -> None:
        self._receiver = await self._call(lambda: WeightReceiver(handle, self.engine.device))

    async def begin_update(self) -> None:
        self._update = await self._call(self.engine.begin_update)

    async def drain_bucket(self, pieces: list[Piece]) -> None:
        await self._call(lambda: self._receiver.drain(pieces, self._update))

    async def commit_update(self, version: int | None, sent_checksums: dict[str, int]) -> None:
        def commit() -> None:
            self._update.commit(version)
            self._sent_checksums = sent_checksums
            self._verify_weights()

        await self._call(commit)

    def _verify_weights(self) -> None:
        if self.engine.is_ready:
            require_same_weights(self._rank, self._sent_checksums, self.engine.weight_checksums())

    async def _call(self, action: Callable[[], Any]) -> Any:
        return await asyncio.wrap_future(self._thread.call(action))

    def _output(
        self, tokens: list[int], logprobs: list[float] | None, versions: list[int], reason: str
    ) -> Any:
        versions = versions or [self.engine.weight_version]
        steps = {
            "global_steps": versions[-1],
            "min_global_steps": versions[0],
            "max_global_steps": versions[-1],
        }
        return TokenOutput(token_ids=tokens, log_probs=logprobs, stop_reason=reason, extra_fields=steps)
