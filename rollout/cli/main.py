"""The `rollout` command."""

import argparse
import logging
import re
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub.utils import disable_progress_bars

from rollout.cli.config_files import config_yaml
from rollout.cli.config_tree import ConfigTree, UserConfigs
from rollout.cli.data import show_rows
from rollout.cli.doctor import DEADLINE_S, doctor
from rollout.cli.evaluate import eval_config
from rollout.cli.generate import generate
from rollout.cli.settings import compose_config, load_config
from rollout.cli.sweep_values import combinations, suggesting_multirun
from rollout.config import BenchConfig, EvalConfig, GenerateConfig, ServeConfig, TrainConfig
from rollout.errors import RolloutError, Stopped
from rollout.redaction.secret_values import mask, masked_output
from rollout.tracking.comparison import is_run, write_comparison
from rollout.tracking.logs import RunLogs
from rollout.tracking.report import write_report
from rollout.tracking.terminal import PrintableFormatter, printable

Compose = Callable[[ConfigTree, list[str]], TrainConfig]
_OVERRIDE = re.compile(r"[+~]*[\w.]+=")
_HIDDEN = "(hidden)"
_KEY_FROM_ENVIRONMENT = "${oc.env:ROLLOUT_API_KEY}  # (hidden)"  # read back, a placeholder would be the key


def main(arguments: Sequence[str] | None = None) -> int:
    sys.excepthook = lambda *error: sys.stderr.write(mask("".join(traceback.format_exception(*error))))
    with masked_output():
        return _run(arguments)


def _run(arguments: Sequence[str] | None) -> int:
    parser = argparse.ArgumentParser(prog="rollout", description="Colocated RL training and generation.")
    parser.add_argument("command", choices=COMMANDS, help="add --help after one to see its options")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    chosen = parser.parse_args(arguments)
    handler = logging.StreamHandler()
    handler.setFormatter(PrintableFormatter())
    logging.basicConfig(handlers=[handler])
    if not sys.stderr.isatty():
        disable_progress_bars()
    try:
        COMMANDS[chosen.command](chosen.arguments)
    except RolloutError as error:
        _explain(f"error: {error}", error)
        return 2
    except Stopped as stop:
        _explain(f"Stopped by {signal.Signals(stop.signal_number).name}.", stop)
        return 128 + stop.signal_number
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 0


def _explain(headline: str, error: Exception) -> None:
    print(printable("\n".join([headline, *getattr(error, "__notes__", [])])), file=sys.stderr)


def _train(arguments: list[str]) -> None:
    parser = _config_parser("train", "Train a model with RL, distillation or SFT.", "KEY=VALUE")
    parser.add_argument(
        "--dry-run", action="store_true", help="print what the run needs of each GPU's memory, and stop"
    )
    if config := _single_run(parser, arguments, TrainConfig, compose_config):
        from rollout.controller.launch import train  # imports Ray, which the other commands do without

        train(config)


def _eval(arguments: list[str]) -> None:
    parser = _config_parser("eval", "Measure a model's reward and pass@K on data.val.", "KEY=VALUE")
    if config := _single_run(parser, arguments, EvalConfig, eval_config):
        from rollout.controller.evaluation import evaluate  # imports Ray

        evaluate(config)


def _single_run(parser: argparse.ArgumentParser, arguments: list[str], schema: type, compose: Compose) -> Any:
    """Its config, or None once a sweep has been run, or the config or its memory plan shown."""
    parser.add_argument(
        "-m", "--multirun", action="store_true", help="a run for each combination, as in seed=0,1 steps=5,10"
    )
    options = parser.parse_intermixed_args(arguments)
    tree = ConfigTree("train", schema, _user_configs(options))
    is_dry_run = getattr(options, "dry_run", False)
    if options.multirun and is_dry_run:
        parser.error("--dry-run plans one run, so leave --multirun out")
    if options.multirun:
        return _sweep(options, tree, compose)
    with suggesting_multirun(options.words):
        config = compose(tree, options.words)
    if options.show_config:
        return _show(config)
    if is_dry_run:
        from rollout.cli.dry_run import dry_run  # imports the trainer

        return dry_run(config)
    return config


def _sweep(options: argparse.Namespace, tree: ConfigTree, compose: Compose) -> None:
    runs, configs = combinations(options.words, tree), []
    for run in runs:
        with run.named_in_errors():
            configs.append(compose(tree, run.overrides))
    if options.show_config:
        for run, config in zip(runs, configs, strict=True):
            print(f"--- # {run.label!r}")
            _show(config)
        return
    from rollout.cli.sweep import sweep  # imports Ray

    sweep(runs, configs)


def _generate(arguments: list[str]) -> None:
    parser = _config_parser(
        "generate",
        "Print samples from a model, or write those of data.path=FILE to output=FILE.",
        "PROMPT|KEY=VALUE",
    )
    parser.add_argument("--prompt", action="append", default=[], help="a prompt that looks like KEY=VALUE")
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
    parser.add_argument("--json", action="store_true", help="an object per prompt, with ids and log-probs")
    options = parser.parse_intermixed_args(arguments)
    overrides = [word for word in options.words if _OVERRIDE.match(word)]
    config = load_config("generate", GenerateConfig, overrides, _user_configs(options))
    if options.show_config:
        return _show(config)
    prompts = [word for word in options.words if word not in overrides] + options.prompt
    generate(config, prompts, raw=options.raw, as_json=options.json)


def _bench(arguments: list[str]) -> None:
    parser = _config_parser("bench", "Measure the engine on RL workloads.", "KEY=VALUE")
    options = parser.parse_intermixed_args(arguments)
    config = load_config("bench", BenchConfig, options.words, _user_configs(options))
    if options.show_config:
        return _show(config)
    from rollout.cli.bench import bench  # imports transformers' models

    bench(config)


def _serve(arguments: list[str]) -> None:
    parser = _config_parser("serve", "Serve a model over OpenAI's API.", "KEY=VALUE")
    options = parser.parse_intermixed_args(arguments)
    config = load_config("serve", ServeConfig, options.words, _user_configs(options))
    if options.show_config:
        return _show(replace(config, api_key=config.api_key and _HIDDEN))
    from rollout.cli.serve import serve  # imports the HTTP server

    serve(config)


def _doctor(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="rollout doctor", description="Check this installation and machine."
    )
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument(
        "--deadline", type=float, default=DEADLINE_S, metavar="SECONDS", help="for each wait on the workers"
    )
    parser.add_argument(
        "words", nargs="*", metavar="KEY=VALUE", help="also try real workers: workers=8 tensor_parallel=2"
    )
    options = parser.parse_intermixed_args(arguments)
    doctor(options.device, options.words, options.deadline)


def _data(arguments: list[str]) -> None:
    description = (
        "Print rows as training reads them. With model.path or --config, also as the model gets them."
    )
    parser = _config_parser("data", description, "FILE KEY=VALUE")
    options = parser.parse_intermixed_args(arguments)
    if not options.words:
        parser.error("give a file, a folder, a quoted glob, or hf://datasets/OWNER/NAME/FILES")
    source, *overrides = options.words
    config = load_config("train", TrainConfig, overrides, _user_configs(options))
    if options.show_config:
        return _show(config)
    keys = {override.partition("=")[0].lstrip("+") for override in overrides}
    has_configs = _user_configs(options) != UserConfigs()
    show_rows(source, config, with_model=bool(has_configs or keys & {"model.path", "lora.path", "recipe"}))


def _report(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="rollout report", description="Write a run's report.html again, or one that compares runs."
    )
    parser.add_argument(
        "folders", nargs="+", type=Path, metavar="RUN", help="a run's or a sweep's output_dir"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="else RUN/report.html, or comparison.html for several",
    )
    options = parser.parse_intermixed_args(arguments)
    folders = [folder.expanduser() for folder in options.folders]
    default = folders[0] / "report.html" if len(folders) == 1 else Path("comparison.html")
    path = (options.output or default).expanduser()
    if path.suffix not in (".html", ".htm"):
        parser.error(f"--output must name an .html file, not {path}")
    if len(folders) == 1 and is_run(folders[0]):
        write_report(RunLogs(folders[0]), path)
    else:
        write_comparison(folders, path)
    print(printable(str(path)))


def _export(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="rollout export", description="Write a checkpoint or an adapter as a plain, merged model."
    )
    parser.add_argument(
        "checkpoint", metavar="CHECKPOINT", help="a folder, or NAME or NAME@REVISION on the hub"
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="a new or empty one")
    parser.add_argument(
        "--dtype", default="float32", help="bfloat16 and float16 halve the size, and round small changes away"
    )
    parser.add_argument("--base", metavar="MODEL", help="the adapter's base, if it has moved")
    parser.add_argument(
        "--unquantized-base",
        action="store_true",
        help="merge into the base as it is stored, although the adapter was trained on it quantized",
    )
    options = parser.parse_args(arguments)
    from rollout.cli.export import export  # imports transformers' models

    folder = options.folder.expanduser().resolve()
    export(options.checkpoint, folder, options.dtype, options.base, quantized=not options.unquantized_base)
    print(printable(str(folder)))


def _config_parser(command: str, description: str, words: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"rollout {command}", description=description)
    parser.add_argument("words", nargs="*", metavar=words, help="for example, model.path=Qwen/Qwen3-1.7B")
    parser.add_argument(
        "--config",
        type=Path,
        action="append",
        metavar="FILE",
        help="a YAML file of settings; a later one wins",
    )
    parser.add_argument(
        "-cd", "--config-dir", type=Path, action="append", metavar="DIR", help="a folder of your own configs"
    )
    parser.add_argument(
        "-cp",
        "--config-path",
        type=Path,
        metavar="DIR",
        help="likewise, and its files replace ours of their names",
    )
    parser.add_argument("-cn", "--config-name", metavar="NAME", help="the main config in those folders")
    parser.add_argument("--show-config", action="store_true", help="print every key and its value, and stop")
    return parser


def _user_configs(options: argparse.Namespace) -> UserConfigs:
    return UserConfigs(
        options.config or (), options.config_dir or (), options.config_path, options.config_name
    )


def _show(config: object) -> None:
    shown = config_yaml(config).replace(f"\napi_key: {_HIDDEN}\n", f"\napi_key: {_KEY_FROM_ENVIRONMENT}\n")
    print(printable(shown), end="")


COMMANDS = {
    "train": _train,
    "eval": _eval,
    "generate": _generate,
    "serve": _serve,
    "bench": _bench,
    "doctor": _doctor,
    "data": _data,
    "report": _report,
    "export": _export,
}
