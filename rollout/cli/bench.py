"""`rollout bench`: settles the model and the training recipe, and runs the suite."""

from dataclasses import replace
from pathlib import Path

from rollout.bench.suite import Suite
from rollout.cli.settings import load_config
from rollout.config import CONFIG_FOLDER, BenchConfig, TrainConfig

SHAPES = {folder.name: folder for folder in (CONFIG_FOLDER / "shapes").iterdir()}


def bench(config: BenchConfig) -> None:
    if config.model.path in SHAPES and not Path(config.model.path).is_dir():
        config = replace(config, model=replace(config.model, path=str(SHAPES[config.model.path])))
    config = config.with_base_and_adapter()
    recipe = load_config("train", TrainConfig, ["recipe=qwen3_1.7b_gsm8k"])
    device = config.device.partition(":")[0]
    training = replace(
        recipe, model=config.model, engine=config.engine, lora=config.lora, device=device, exact=config.exact
    )
    Suite(config, training).run()
