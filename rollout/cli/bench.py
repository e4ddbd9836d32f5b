"""`rollout bench`: settles the model and the training recipe, and runs the suite."""

from dataclasses import replace
from pathlib import Path

from rollout.bench.suite import Suite
from rollout.cli.settings import CONFIG_FOLDER, load_config
from rollout.config import BenchConfig, TrainConfig

SHAPES = {folder.name: folder for folder in (CONFIG_FOLDER / "shapes").iterdir()}


def bench(config: BenchConfig) -> None:
    model = config.model
    folder = Path(model.path).expanduser()
    if folder.is_dir() or model.path in SHAPES:
        model = replace(model, path=str(folder.resolve() if folder.is_dir() else SHAPES[model.path]))
    recipe = load_config("train", TrainConfig, ["recipe=qwen3_1.7b_gsm8k"])
    device = config.device.partition(":")[0]
    training = replace(recipe, model=model, engine=config.engine, device=device, exact=config.exact)
    Suite(replace(config, model=model), training).run()
