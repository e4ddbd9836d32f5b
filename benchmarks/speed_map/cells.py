"""The map: what each cell is divided by, and which process measures each figure."""

from typing import NamedTuple

FAMILIES = {
    "update-qwen3": "qwen3-1.7b",
    "update-qwen3.5": "qwen3.5-4b",
    "update-gemma3": "gemma-3-4b",
    "update-mixture": "qwen3-30b-a3b",
    "update-general": "smollm3-3b",
}
UPDATES = {
    "update": (),
    "update-ppo": ("algorithm=ppo",),
    "update-kl": ("algorithm.kl_coef=0.01",),
    "update-distillation": ("algorithm=distillation", "teacher.path={model}", "teacher.load_format=dummy"),
    "update-top_p": ("sampling.top_p=0.9",),
    "update-lora": ("lora.rank=16",),
}
PLUGINS = ("trl", "swift", "verl")

OVER = {
    "engine": "floor",
    **dict.fromkeys(("engine-top_p", "engine-lora", "serve", "serve-stream", "workers"), "engine"),
    "generate": "bare-script",
    "eval": "bare-script",
    "policy": "step-floor",
    "train-step": "policy",
    "train-save": "train-step",
    "train-step-after-save": "train-step",
    "train": "train-steps",
    **dict.fromkeys(PLUGINS, "policy"),
    "math": "scripted-engine",
    "judge": "scripted-engine",
    "tools": "scripted-engine-long",
    **{name: "update" for name in UPDATES if name != "update"},
    **{name: f"{name}-arithmetic" for name in FAMILIES},
}


class Start(NamedTuple):
    """One process. Its function is named, not imported, so that this one stays off the GPU."""

    function: str
    figures: tuple[str, ...]
    gpu_seconds: int
    """A guess for an H100 with its kernels compiled, for both sizes."""
    arguments: tuple[str, ...] = ()


PREPARATION = Start("models:prepare", (), 25)
# Generation comes before the commands, so that no command is the first to compile a kernel.
STARTS = [
    Start("generation:engine_and_server", ("engine", "floor", "engine-top_p", "serve", "serve-stream"), 75),
    Start("generation:engine_with_lora", ("engine-lora",), 35),
    Start("generation:workers", ("workers",), 45),
    Start("generation:scripted_engine", ("scripted-engine", "scripted-engine-long"), 50),
    Start("sampling:scored_batch", ("math",), 50, ("math",)),
    Start("sampling:scored_batch", ("judge",), 75, ("judge",)),
    Start("sampling:scored_batch", ("tools",), 65, ("tools",)),
    Start("sampling:policy", ("policy", "step-floor"), 75),
    Start("commands:bare_script", ("bare-script",), 40),
    Start("commands:generate", ("generate",), 40),
    Start("commands:evaluate", ("eval",), 65),
    Start(
        "commands:train", ("train", "train-steps", "train-step", "train-save", "train-step-after-save"), 220
    ),
    *(Start("updates:feature", (name,), 40, (name, *settings)) for name, settings in UPDATES.items()),
    *(
        Start("updates:family", (name, f"{name}-arithmetic"), 75, (name, each))
        for name, each in FAMILIES.items()
    ),
    Start("plugins:step", ("trl",), 120, ("trl",)),
    Start("plugins:step", ("swift",), 140, ("swift",)),
    Start("plugins:step", ("verl",), 260, ("verl",)),
]
