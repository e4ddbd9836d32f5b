"""The actor that veRL calls for one replica. It holds that replica's `RolloutWorkers`."""

import asyncio
import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.replica import TokenOutput

from rollout import RolloutWorkers
from rollout.engine.requests import derive_key
from rollout.models.adapter import AdapterSpec
from rollout.models.rotary import longest_context
from rollout.workers.ray_internals import expect_blocking_calls
from rollout.workers.threaded import EngineThread
from rollout.workers.weight_links import Receipt, WeightLink
from trainer_adapters.shared.engines import require_sound, save_description, with_images
from trainer_adapters.shared.support import refuse_unsupported
from trainer_adapters.verl import settings
from trainer_adapters.verl.placement import BesideTrainers, TrainerPlace


class Server:
    async def start(
        self,
        config: Any,
        model_config: Any,
        rank: int,
        places: list[TrainerPlace],
        adapter: AdapterSpec | None = None,
    ) -> None:
        """Apart from the constructor, so that a refusal reaches the user whole."""
        model = omega_conf_to_dataclass(model_config)
        settings.check(config)
        expect_blocking_calls()
        keywords = settings.engine_keywords(config, longest_context(model.hf_config.get_text_config()))
        device = keywords.get("device", "auto").partition(":")[0]
        with tempfile.TemporaryDirectory() as folder:
            save_description(
                model.hf_config, model.generation_config, model.tokenizer, model.processor, Path(folder)
            )
            self.engine = await asyncio.to_thread(
                RolloutWorkers,
                folder,
                workers=len(places),
                tensor_parallel=len(places),
                placement_group=BesideTrainers(places, places[0].device if device == "auto" else device),
                restarts=0,  # veRL sends weights only when it chooses
                bucket_mib=settings.own_option(config, "bucket_mib"),
                engine_timeout_s=settings.own_option(config, "engine_timeout_s"),
                load_format="dummy",
                adapter=adapter,
                **keywords,
            )
        self._thread = EngineThread(self.engine)
        self._config = config
        self._rank = rank
        self._request_numbers = itertools.count()
        self._trainers = len(places)
        self._arrived: dict[int, Any] = {}
        self._meeting: asyncio.Future[Any] = asyncio.Future()
        self._accepting = asyncio.Event()
        self._accepting.set()
        self._rejecting = False
        await self._call(lambda: self.engine.sleep(2))  # so that nothing is drawn with the dummy weights
        await self.wake_up()

    async def generate(
        self,
        request_id: str,
        prompt_ids: list[int],
        sampling_params: dict[str, Any],
        image_data: list[Any] | None = None,
        **extras: Any,
    ) -> Any:
        refuse_unsupported({f"requests without {name}": not value for name, value in extras.items()})
        [prompt] = (
            await asyncio.to_thread(with_images, [prompt_ids], [image_data]) if image_data else [prompt_ids]
        )
        while not self._accepting.is_set():
            if self._rejecting:
                return self._output([], [] if sampling_params.get("logprobs") else None, [], "aborted")
            await self._accepting.wait()
        # Requests come in no fixed order, so a number, not the prompt, keeps their samples apart.
        seed = derive_key(
            self._config.seed, self._rank, self.engine.weight_version, next(self._request_numbers)
        )
        params = settings.request_params(self._config, sampling_params, len(prompt_ids), seed)
        group = await asyncio.wrap_future(self._thread.generate(prompt, params))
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

    async def wake_up(self, tags: Any = None) -> None:
        await self._call(lambda: self.engine.wake_up(tags))

    async def wake_up_together(self, place: int, tags: Any) -> None:
        """Only each trainer knows when its GPU has room."""
        await self._together(place, None, lambda _: self.engine.wake_up(tags))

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

    async def begin_update(self, place: int) -> WeightLink:
        return (await self._together(place, None, lambda _: self.engine.open_links()))[place]

    async def commit_update(self, place: int, receipt: Receipt, version: int | None) -> None:
        await self._together(place, receipt, lambda receipts: self.engine.commit_links(receipts, version))

    async def _together(self, place: int, value: Any, action: Callable[[dict[int, Any]], Any]) -> Any:
        """Once every trainer of the replica has called, `action` runs once, on what they brought."""
        arrived, meeting = self._arrived, self._meeting
        arrived[place] = value
        if len(arrived) == self._trainers:
            self._arrived, self._meeting = {}, asyncio.Future()
            meeting.set_result(asyncio.ensure_future(self._call(lambda: action(arrived))))
        return await (await meeting)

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
