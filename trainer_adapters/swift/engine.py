"""The engine, in the shape that ms-swift's colocate mode calls."""

from collections.abc import Iterable
from copy import copy
from typing import Any, Literal

import torch
from swift.infer_engine.protocol import ChatCompletionResponse, ChatCompletionResponseChoice, ChatMessage

from rollout import Prompt, RolloutError, Sample, SamplingParams
from trainer_adapters.shared.engines import InProcessEngine, start_engine, with_images
from trainer_adapters.shared.lora import choose_unmerged
from trainer_adapters.shared.merging import FrozenBase
from trainer_adapters.shared.processes import failing_together, require_nccl_can_sleep
from trainer_adapters.shared.support import refuse_unsupported
from trainer_adapters.swift.internals import BaseEngine, tensor_parallel_group, zero3_gather
from trainer_adapters.swift.settings import check_merging, engine_keywords


class Lifecycle:
    """Stands for three of vLLM's objects: its engine, its executor and its model."""

    model_config = None  # tells ms-swift that loaded weights need no more processing

    def __init__(self, rollout: InProcessEngine) -> None:
        self._rollout = rollout

    @property
    def is_sleeping(self) -> bool:
        return self._rollout.engine.is_sleeping

    def sleep(self, level: Literal[1, 2]) -> None:
        self._rollout.engine.sleep(level)

    def wake_up(self, tags: Any = None) -> None:
        self._rollout.engine.wake_up(tags)

    def load_weights(self, named_tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        self._rollout.write(named_tensors)

    def reset_prefix_cache(self) -> None:
        """Also the only sign that an update's last tensors have come."""
        self._rollout.commit()
        self._rollout.engine.reset_prefix_cache()

    def reset_mm_cache(self) -> None:
        """No image's features outlive an update."""

    reset_encoder_cache = reset_mm_cache


class SwiftEngine(BaseEngine):
    def __init__(self, trainer: Any) -> None:
        model = trainer.model
        template = copy(trainer.template)
        template.padding_free, template.sequence_parallel_size = False, 1
        super().__init__(template)
        group = tensor_parallel_group(trainer)
        if trainer.args.sleep_level > 0:
            require_nccl_can_sleep(group)
        keywords = engine_keywords(trainer)
        self.lora = choose_unmerged(
            model, keywords, zero3_gather(trainer), trainer.accelerator.is_main_process
        )
        if self.lora:
            keywords["adapter"] = self.lora.spec
        else:
            check_merging(trainer)
            self._base = FrozenBase(model)
        engine = start_engine(
            model.config, model.generation_config, self.tokenizer, template.processor, keywords
        )
        self.max_model_len = engine.max_model_len
        self.rollout = InProcessEngine(engine, trainer.accelerator.process_index, group, model)
        self.engine = self.inner_model = self.inner_model_executor = Lifecycle(self.rollout)

    def infer(self, infer_requests: list[Any], request_config: Any, **_: Any) -> list[Any]:
        with failing_together(self.rollout.group):
            has_media = any(request.audios or request.videos for request in infer_requests)
            refuse_unsupported(
                {"prompts without audio or video": not has_media, "n=1": request_config.n == 1}
            )
            self.template.set_mode("vllm")
            encoded = [
                self.template.encode(request, return_template_inputs=True) for request in infer_requests
            ]
            stops = self._stops([*request_config.stop, *self.template.template_meta.stop_words])
            params = [self._params(copy(request_config), inputs, stops) for inputs in encoded]
            prompts = with_images(*([each.get(key) for each in encoded] for key in ("input_ids", "images")))
            for prompt, inputs in zip(prompts, encoded, strict=True):
                if isinstance(prompt, Prompt):
                    self._require_same_processing(prompt, inputs.get("mm_processor_kwargs") or {})
        samples = self.rollout.generate_gathered(prompts, params)
        return [
            self._response(request, inputs, sample)
            for request, inputs, sample in zip(infer_requests, encoded, samples, strict=True)
        ]

    async def infer_async(self, *_: Any, **__: Any) -> Any:
        raise RolloutError(
            "The rollout engine has no asynchronous calls in ms-swift. Use --async_generate false."
        )

    def _require_same_processing(self, prompt: Prompt, options: dict[str, Any]) -> None:
        """Its prompts have only a marker for each image, so no count of tokens would show a difference."""
        refuse_unsupported({f"no {key} for images": key == "do_resize" for key in options})
        if not options.get("do_resize", True):
            for image in prompt.images:
                self.rollout.engine.codec.image_processor.require_unscaled(image)

    def _stops(self, stop_words: list[Any]) -> dict[str, Any]:
        # A special token is always drawn whole, so its text need not be watched for at every step.
        special = {token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        texts = [text for text in self.stop_texts(stop_words) if text not in special]
        return {"stop": texts, "stop_token_ids": self.stop_token_ids(stop_words)}

    def _params(self, config: Any, inputs: dict[str, Any], stops: dict[str, Any]) -> SamplingParams:
        self.set_default_max_tokens(config, inputs)
        if self.rollout.group is not None:
            config.seed = None  # ms-swift's is the same at every step, so a prompt's samples would be too
        given = {
            name: getattr(config, name)
            for name in ("max_tokens", "temperature", "top_k", "top_p", "min_p", "seed")
        }
        settings = {name: value for name, value in given.items() if value is not None}
        return SamplingParams(**settings, **stops, filtered_logprobs=True)

    def _response(self, request: Any, inputs: dict[str, Any], sample: Sample) -> Any:
        context = inputs["template_inputs"]
        text = self.template.decode_generate_ids(sample.token_ids, template_inputs=context)
        choice = ChatCompletionResponseChoice(
            index=0,
            message=ChatMessage("assistant", text, tool_calls=self.tool_calls(text, context)),
            finish_reason=sample.finish_reason,
            logprobs={"content": [{"logprob": logprob} for logprob in sample.logprobs]},
            token_ids=sample.token_ids,
        )
        return ChatCompletionResponse(
            model=self.model_name,
            choices=[choice],
            usage=self.usage(len(inputs["input_ids"]), len(sample.token_ids)),
            prompt_token_ids=inputs["input_ids"],
            **({"id": request.uuid} if getattr(request, "uuid", None) else {}),
        )
