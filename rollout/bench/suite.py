"""Runs the chosen measurements, one engine at a time."""

import resource
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from rollout.bench.engine_timings import busy_fractions, random_adapter, time_generation, time_sleep
from rollout.bench.floor import Floor
from rollout.bench.replay import replaying
from rollout.bench.report import Report
from rollout.bench.transformers_timings import random_model, time_transformers
from rollout.bench.update_timings import time_updates
from rollout.bench.workloads import NAMES, Workload, draw_workload
from rollout.config import BenchConfig, TrainConfig
from rollout.engine.engine import Engine
from rollout.engine.sizing import choose_device, choose_dtype
from rollout.errors import require_choice
from rollout.models.registry import build_model, read_config
from rollout.training.adapter_choice import first_adapter
from rollout.weights.files import find_model

MEASURES = (
    "generate",
    "filters",
    "sleep",
    "no-group-attention",
    "transformers",
    "step",
    "update",
    "busy",
    "partial",
)
SEED = 0
COUNTS = ("preemptions", "decode_steps", "drafted_tokens", "accepted_tokens")
FILTERS = {"top_k": 20, "top_p": 0.9}
CUT = {"samples": 32, "length": 128}  # what transformers can do in seconds


class Suite:
    def __init__(self, config: BenchConfig, train_config: TrainConfig) -> None:
        for measure in config.measure:
            require_choice("Each of measure", measure, MEASURES)
        for name in config.workloads:
            require_choice("Each of workloads", name, NAMES)
        self._config = config
        self._train_config = train_config
        self._params = config.sampling.params(seed=SEED)
        self._device = choose_device(config.device)
        self._dtype = choose_dtype(config.model.dtype, self._device.type)
        self._model_config = model = read_config(find_model(config.model.path, weights=False))
        self._adapter = None
        if config.lora.is_on:
            built = build_model(model, implementation=config.engine.implementation)
            self._adapter, _ = first_adapter(config.lora, built.parameters.adaptable)
        peaks = config.peak_bytes_per_second, config.peak_flops
        self._floor = Floor(
            model,
            self._dtype,
            *peaks,
            config.engine.quantization,
            config.engine.kv_cache_dtype,
            self._adapter,
        )
        self._workloads = [
            draw_workload(name, model.vocab_size, config.prompt_scale, config.recording)
            for name in config.workloads
        ]
        self._report = Report(Path(config.output).expanduser(), asdict(config), self._device)

    def run(self) -> None:
        chosen = set(self._config.measure)
        if chosen - {"no-group-attention", "step", "update", "busy"}:
            self._measure_engine(chosen)
        if "no-group-attention" in chosen:
            with self._start_engine(group_attention=False) as engine:
                for workload in self._workloads:
                    self._generate("no-group-attention", engine, workload)
        if "transformers" in chosen:
            self._measure_transformers()
        if "step" in chosen:
            from rollout.bench.step_timings import time_steps  # imports Ray

            for measure, figures in time_steps(self._train_config, self._workloads[0]):
                self._report.add(measure, self._workloads[0].name if measure == "step" else None, **figures)
        if "update" in chosen:
            self._measure_updates(self._workloads[0])
        if "busy" in chosen and self._device.type == "cuda":
            # Last, because the profiler keeps GPU memory and slows this process for good.
            with self._start_engine() as engine:
                last = self._workloads[-1]
                with replaying(engine, last, SEED):
                    self._report.add("busy", last.name, **busy_fractions(engine, last, self._params))

    def _measure_engine(self, chosen: set[str]) -> None:
        with self._start_engine(report=True) as engine:
            for workload in self._workloads:
                if "generate" in chosen:
                    self._generate("generate", engine, workload)
                if "transformers" in chosen:
                    self._generate("generate", engine, workload.cut(**CUT))
            if "filters" in chosen:
                self._generate("filters", engine, self._workloads[0], **FILTERS)
            if "partial" in chosen:
                from rollout.bench.partial_timings import STEPS, time_partial_rollouts  # imports Ray

                name, vocab = self._config.workloads[0], self._model_config.vocab_size
                workload = draw_workload(
                    name, vocab, self._config.prompt_scale * STEPS, self._config.recording
                )
                for measure, figures in time_partial_rollouts(
                    engine, workload, self._params, self._train_config
                ):
                    self._report.add(measure, name, **figures)
            if "sleep" in chosen:
                self._report.add("sleep 1", None, **time_sleep(engine, 1))
                self._report.add("sleep 2", None, **time_sleep(engine, 2))

    def _measure_updates(self, workload: Workload) -> None:
        limits = self._config.update_memory_gib
        results = time_updates(self._train_config, workload, self._model_config.vocab_size, limits)
        for limit, figures in zip(limits, results, strict=True):
            self._report.add(
                "update" if limit is None else f"update in {limit:g} GiB", workload.name, **figures
            )

    def _measure_transformers(self) -> None:
        model = random_model(self._model_config, self._device, self._dtype)
        for workload in (each.cut(**CUT) for each in self._workloads):
            self._add_rate("transformers", workload, time_transformers(model, workload))
        del model
        torch.cuda.empty_cache()

    def _start_engine(self, report: bool = False, **changes: bool) -> Engine:
        started = time.perf_counter()
        keywords: dict[str, Any] = {"adapter": self._adapter} | self._config.engine_keywords(**changes)
        engine = Engine(self._config.model.path, **keywords)
        if report:
            self._report.add("start", None, seconds=time.perf_counter() - started)
        if self._adapter and self._config.lora.path is None:
            engine.update_weights(random_adapter(self._adapter))
        time_generation(engine, self._workloads[0].cut(samples=512, length=4), self._params)  # warms up
        return engine

    def _generate(self, measure: str, engine: Engine, workload: Workload, **changes: float) -> None:
        before, repeats = engine.counters, self._config.repeats
        with replaying(engine, workload, SEED):
            seconds = time_generation(engine, workload, replace(self._params, **changes), repeats)  # type: ignore[arg-type]
        counts = {name: vars(engine.counters)[name] - vars(before)[name] for name in COUNTS}
        peak_host_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        self._add_rate(measure, workload, seconds, **counts, peak_host_mib=peak_host_mib)

    def _add_rate(self, measure: str, workload: Workload, seconds: float, **extras: float) -> None:
        rates = {
            "tokens_per_second": workload.output_tokens / seconds,
            "ratio_to_floor": seconds / self._floor.seconds(workload),
        }
        self._report.add(measure, workload.name, seconds=seconds, **rates, **extras)
