"""Times each door and each feature, small and large, as a ratio to its floor or to our own best path.

python -m benchmarks.speed_map --list
python -m benchmarks.speed_map serve workers 'update-*/large'
python -m benchmarks.speed_map --tiny

Run it from the checkout's root. docs/performance.md has the method.
"""

import argparse
import json
import os
import time
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.speed_map.bench import REAL, SIZES, TINY, Bench
from benchmarks.speed_map.cells import OVER, PLUGINS, PREPARATION, STARTS, Start
from benchmarks.speed_map.processes import StartFailed, messages_of
from benchmarks.speed_map.versions import versions
from rollout.tracking.terminal import printable

CELLS = {f"{name}/{size}": f"{over}/{size}" for name, over in OVER.items() for size in SIZES}
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled"}
OFFLINE |= {"USE_HUB_KERNELS": "0"}  # or transformers would fetch some for TRL and ms-swift


class Results:
    """Its file is whole after every figure."""

    def __init__(self, path: Path, cells: list[str], is_tiny: bool) -> None:
        self._path, self._cells = path, cells
        self.content: dict[str, Any] = {"tiny": is_tiny, "versions": versions()}
        self.content |= {"notes": {}, "figures": {}, "process_seconds": {}}

    def add(self, section: str, entries: dict[str, Any]) -> None:
        self.content[section] |= entries
        unfinished = self._path.with_name(self._path.name + ".partial")
        cells = {cell: self._cell(cell) for cell in self._cells}
        unfinished.write_text(json.dumps({"cells": cells} | self.content, indent=2) + "\n")
        unfinished.replace(self._path)

    def table(self) -> str:
        packages = ", ".join(f"{name} {release}" for name, release in self.content["versions"].items())
        lines = [f"{self.content['notes'].get('device')}; {packages}"]
        lines += [f"{'Cell':<29}{'Seconds':>9}{'Ratio':>11}  Over"]
        for name in self._cells:
            cell = self._cell(name)
            seconds = f"{cell['seconds']:.3f}" if "seconds" in cell else ""
            ratio = f"{cell['ratio']:.2f}" if "ratio" in cell else ""
            lines += [f"{name:<29}{seconds:>9}{ratio:>11}  {cell.get('problem', cell['over'])}"]
        return printable("\n".join(lines))

    def _cell(self, name: str) -> dict[str, Any]:
        own, base = (self.content["figures"].get(key, {"problem": "not run"}) for key in (name, CELLS[name]))
        cell = own | {"over": CELLS[name]}
        if "problem" in own:
            return cell
        if "problem" in base:
            return cell | {"problem": f"{CELLS[name]} {base['problem']}"}
        return cell | {"over_seconds": base["seconds"], "ratio": own["seconds"] / base["seconds"]}


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "patterns", nargs="*", default=["*"], help="cells, as NAME or NAME/SIZE, with * allowed"
    )
    parser.add_argument("--list", action="store_true", help="show the cells and their cost, and run nothing")
    parser.add_argument("--tiny", action="store_true", help="tiny models and sizes on the CPU, as a trial")
    parser.add_argument("--repeats", type=int, help=f"timed runs of a cell ({REAL.repeats} by default)")
    parser.add_argument("--output", type=Path, default=Path("speed_map.json"))
    parser.add_argument("--folder", type=Path, default=Path("outputs/speed_map"), help="for models and logs")
    parser.add_argument("--timeout", type=float, default=540, help="seconds for one process")
    for name in PLUGINS:
        parser.add_argument(f"--{name}", metavar="PYTHON", help=f"the command of an interpreter with {name}")
    arguments = parser.parse_args()
    for pattern in arguments.patterns:
        if not matching([pattern]):
            parser.error(f"No cell matches {pattern!r}. The names are: {', '.join(OVER)}.")
    return arguments


def matching(patterns: list[str]) -> list[str]:
    whole = [pattern if "/" in pattern else f"{pattern}/*" for pattern in patterns]
    return [cell for cell in CELLS if any(fnmatchcase(cell, pattern) for pattern in whole)]


def figures_of(start: Start, wanted: frozenset[str]) -> list[str]:
    return [key for name in start.figures for size in SIZES if (key := f"{name}/{size}") in wanted]


def main() -> int:
    arguments = read_arguments()
    cells = matching(arguments.patterns)
    interpreters = {name: getattr(arguments, name) for name in PLUGINS}
    absent = matching([name for name in PLUGINS if not interpreters[name]])
    wanted = frozenset(key for cell in cells if cell not in absent for key in (cell, CELLS[cell]))
    starts = [PREPARATION, *(start for start in STARTS if figures_of(start, wanted))]
    if arguments.list:
        for start in starts:
            print(f"{start.gpu_seconds:>5} s  {' '.join(figures_of(start, wanted)) or 'models and rows'}")
        print(f"{sum(start.gpu_seconds for start in starts):>5} s  in all, as a guess for an H100")
        return 0

    os.environ.update(OFFLINE)
    folder = arguments.folder.resolve() / ("tiny" if arguments.tiny else "real")
    folder.mkdir(parents=True, exist_ok=True)
    scale = TINY if arguments.tiny else REAL
    scale = replace(scale, repeats=arguments.repeats or scale.repeats)
    bench = partial(Bench, scale, folder, interpreters, wanted)
    results = Results(arguments.output, cells, arguments.tiny)
    unnamed = {"problem": "not run: no interpreter was named for it"}
    results.add("figures", {cell: unnamed for cell in cells if cell in absent})
    for start in starts:
        name, began = start.figures[0] if start.figures else "models", time.perf_counter()
        log = folder / f"{name}.log"
        print(f"{name}: logging to {log}", flush=True)
        try:
            for section, entries in messages_of(start, bench, log, arguments.timeout):
                results.add(section, entries)
        except StartFailed as failure:
            print(printable(f"{name} failed: {failure}"), flush=True)
            if start is PREPARATION:
                return 1
            missing = [key for key in figures_of(start, wanted) if key not in results.content["figures"]]
            results.add("figures", {key: {"problem": f"failed: {failure}"} for key in missing})
        results.add("process_seconds", {name: time.perf_counter() - began})
    print(results.table())
    return int(any("problem" in results.content["figures"][key] for key in wanted))


if __name__ == "__main__":
    raise SystemExit(main())
