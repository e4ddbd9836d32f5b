"""The trainer's update alone: with each feature, and at each family's shape."""

from benchmarks.speed_map.bench import SAMPLES, SIZES, Bench
from benchmarks.speed_map.floors import update_arithmetic
from benchmarks.speed_map.models import SHAPE, recorded, vocab_size_of
from rollout.bench.update_timings import UpdateTimer, only_rank
from rollout.bench.workloads import Workload, draw_workload
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.engine.sizing import choose_device

SHARE_OF_MATH = 0.25  # the whole takes minutes at 4B on a slow path


def feature(bench: Bench, name: str, *settings: str) -> None:
    """With the recorded rewards, so a feature also pays for the samples that plain GRPO can skip."""
    settings = tuple(each.format(model=bench.model(SHAPE)) for each in settings)
    _measure(bench, name, SHAPE, {size: recorded(bench, size) for size in SIZES}, settings)


def family(bench: Bench, name: str, shape: str) -> None:
    """On math's batch, where every sample has a gradient."""
    math = draw_workload("math", vocab_size_of(bench.model(shape)))
    length = bench.scale.turn_tokens if bench.is_tiny else max(map(max, math.lengths))
    workloads = {
        size: math.cut(round(prompts * SHARE_OF_MATH) * SAMPLES, length)
        for size, prompts in bench.scale.prompts.items()
    }
    bench.measure(f"{name}-arithmetic", lambda size: update_arithmetic(bench.model(shape), workloads[size]))
    _measure(bench, name, shape, workloads, ())


def _measure(
    bench: Bench, name: str, shape: str, workloads: dict[str, Workload], settings: tuple[str, ...]
) -> None:
    own = [*bench.settings(shape), "model.load_format=dummy", "trainer.learning_rate=1e-6", *settings]
    config = load_config("train", TrainConfig, own)
    with only_rank(choose_device(config.device)):
        timer = UpdateTimer(config, workloads["large"], vocab_size_of(bench.model(shape)))

        def seconds(size: str) -> float:
            """The faster of two, as a new length may compile a kernel."""
            return min(timer.time(workloads[size])["seconds"] for _ in range(2))

        bench.measure(name, seconds)
