"""Takes the place of TRL's vLLM back end, which is the route that has importance sampling."""

from contextlib import nullcontext
from dataclasses import fields, replace
from typing import Any, ClassVar

import torch.distributed as dist
from accelerate.utils import is_peft_model

from rollout import Engine, SamplingParams
from trainer_adapters.shared.engines import InProcessEngine, compute_dtype, start_engine, with_images
from trainer_adapters.shared.lora import choose_unmerged
from trainer_adapters.shared.merging import refuse_adapters_on_tied_weights
from trainer_adapters.shared.processes import (
    failing_together,
    require_nccl_can_sleep,
    require_whole_groups,
)
from trainer_adapters.shared.support import check_options, refuse_unsupported, warn_ignored
from trainer_adapters.trl.internals import Generation, replace_vllm

# TRL would train on the tokens that a grammar forced.
GENERATION_KEYS = {field.name for field in fields(SamplingParams)} - {"n", "json_schema", "grammar"}


def use_rollout_engine(**engine_options: Any) -> None:
    """From now on, a GRPOTrainer with `use_vllm=True` generates with our engine. Options are Engine's."""
    check_options(engine_options)
    replace_vllm(type("RolloutGeneration", (RolloutGeneration,), {"options": engine_options}))


class RolloutGeneration(Generation):
    options: ClassVar[dict[str, Any]] = {}

    def start(self) -> Engine:
        self._tokenizer: Any = getattr(self.processing_class, "tokenizer", self.processing_class)
        # TRL keeps vLLM from drawing an image's placeholder, which the engine never does.
        ban = "logit_bias", {getattr(self.model.config, "image_token_id", None): -100}
        self.generation_kwargs: dict[str, Any] = dict(
            each for each in self.generation_kwargs.items() if each != ban
        )
        self._check_settings()
        group = dist.new_subgroups(self.tensor_parallel_size)[0] if self.tensor_parallel_size > 1 else None
        if self.enable_sleep_mode:
            require_nccl_can_sleep(group)
        # The engine does not report which tokens the filters kept, so TRL normalises over the whole
        # vocabulary. So does the engine: otherwise each token would shrink the importance ratio by the
        # share of probability that was kept, and a long sample would have no gradient left.
        self.return_sampling_mask = False
        self._params = self._sampling_params()
        model = self.model
        self._lora = choose_unmerged(model, self.options, self.zero3_gather, self.accelerator.is_main_process)
        keywords = {
            "device": self.accelerator.device,
            "dtype": compute_dtype(model, self.accelerator),
            "gpu_memory_utilization": self.gpu_memory_utilization,
            "max_model_len": self.max_model_length,
            "max_batch_size": min(self.max_num_seqs, 512),
            "tensor_parallel_group": group,
            "adapter": self._lora.spec if self._lora else None,
        }
        engine = start_engine(
            model.config,
            model.generation_config,
            self._tokenizer,
            self.processing_class,
            keywords | self.options,
        )
        self.rollout = InProcessEngine(engine, self.accelerator.process_index, group, model)
        if self.enable_sleep_mode:
            engine.sleep(2)
        self._needs_weights = True
        self.accelerator.wait_for_everyone()
        return engine

    def sync_weights(self) -> None:
        self.rollout.engine.wake_up(["weights"])
        if self._lora:
            self._lora.send_to(self.rollout)
        else:
            with self.trainer_weights() as weights:
                self.rollout.write(weights)
            self.rollout.commit()
        self._needs_weights = False

    def generate(
        self, prompts: list[list[int]], images: Any, num_generations: int, profiler: Any = None
    ) -> tuple[Any, ...]:
        """TRL has already repeated each prompt, and the engine groups the repeats again."""
        if self._needs_weights:
            self.sync_weights()
        with failing_together(self.rollout.group):
            requests = with_images(prompts, images)
        self.rollout.engine.wake_up()
        with profiler or nullcontext():
            samples = self.rollout.generate(requests, [self._params] * len(prompts))
        # Each token has a list of candidates, of which the first is the one drawn.
        logprobs = [[[logprob] for logprob in sample.logprobs] for sample in samples]
        candidates = [[[token] for token in sample.token_ids] for sample in samples]
        sampling_mask = None
        return prompts, [sample.token_ids for sample in samples], logprobs, candidates, sampling_mask

    def sleep(self) -> None:
        if self.enable_sleep_mode and not self._needs_weights:
            self.rollout.engine.sleep(2)
            self._needs_weights = True

    def _check_settings(self) -> None:
        parallelism = self.accelerator.parallelism_config
        refuse_unsupported(
            {
                "vllm_mode='colocate'": self.mode == "colocate",
                "vllm_structured_outputs_regex=None": self.structured_outputs_regex is None,
                "repetition_penalty=1.0": self.repetition_penalty == 1,
                # The ranks that split the trainer's model need equal samples, and each draws its own.
                "parallelism_config.tp_size=1": parallelism is None or parallelism.tp_size == 1,
                # FSDP1 hides an adapter in flat parameters, and TRL does not merge it there.
                "fsdp_version=2 with LoRA": not (self.is_under_fsdp1() and is_peft_model(self.model)),
                **{
                    f"no {key!r} in generation_kwargs": key in GENERATION_KEYS
                    for key in self.generation_kwargs
                },
            }
        )
        refuse_adapters_on_tied_weights(self.model)
        require_whole_groups(self.tensor_parallel_size, self.accelerator.num_processes)
        if self.model_impl == "transformers" and self.accelerator.is_main_process:
            warn_ignored(["vllm_model_impl"])

    def _sampling_params(self) -> SamplingParams:
        settings = {
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k or 0,
            "min_p": self.min_p or 0.0,
            "max_tokens": self.max_completion_length,
        }
        params = SamplingParams(**settings | self.generation_kwargs)
        if not params.ignore_eos:
            return params
        # TRL passes the end tokens as `stop_token_ids`, where they would stop a sample all the same.
        declared = self.model.generation_config.eos_token_id
        ends = {self._tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])}
        return replace(params, stop_token_ids=[token for token in params.stop_token_ids if token not in ends])
