"""`rollout bench`: settles the model and the training recipe, and runs the suite."""

from dataclasses import replace
from pathlib import Path

from rollout.bench.suite import Suite
from rollout.cli.settings import load_config
from rollout.config import CONFIG_FOLDER, BenchConfig, TrainConfig
from rollout.weights.files import pin_model

SHAPES = {folder.name: folder for folder in (CONFIG_FOLDER / "shapes").iterdir()}


def bench(config: BenchConfig) -> None:
    model = config.model
    is_shape = model.path in SHAPES and not Path(model.path).is_dir()
    model = replace(model, path=pin_model(SHAPES[model.path] if is_shape else model.path))
    recipe = load_config("train", TrainConfig, ["recipe=qwen3_1.7b_gsm8k"])
    device = config.device.partition(":")[0]
    training = replace(
        recipe, model=model, engine=config.engine, lora=config.lora, device=device, exact=config.exact
    )
    Suite(replace(config, model=model), training).run()
