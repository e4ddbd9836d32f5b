"""The progress of `rollout eval`, and then its results as a table."""

from collections.abc import Mapping

from rollout.tracking.progress import ProgressDisplay, pass_names


class EvalDisplay(ProgressDisplay):
    def __init__(self, prompts: Mapping[str | None, int], sources: Mapping[str, int] | None = None) -> None:
        """`prompts` counts those of each set, and `sources` those of each `data_source`."""
        super().__init__(sum(prompts.values()))
        self._prompts = prompts
        self._sources = sources or {}

    def show_step(self, step: int, metrics: Mapping[str, float]) -> None:
        lines = [(name, f"val/{name}/", count) for name, count in self._prompts.items() if name]
        if len(lines) != 1:
            lines.append(("(all)", "val/", sum(self._prompts.values())))
        lines += [(name, f"val/{name}/", count) for name, count in self._sources.items()]
        results = {"reward": "reward/mean", "teacher KL": "teacher_kl"} | {
            name: name for name in pass_names(metrics)
        }
        columns = {title: (key, ".4f") for title, key in results.items() if f"val/{key}" in metrics}
        columns |= {
            "length": ("response/length_mean", ".1f"),
            "cut off": ("response/truncated_fraction", ".1%"),
        }
        for title, key in {"not scored": "reward/failures", "errors": "response/errors"}.items():
            if metrics.get(f"val/{key}"):
                columns[title] = key, ".0f"

        table = [["set", "prompts", *columns]]
        for name, prefix, count in lines:
            numbers = [(metrics.get(prefix + key), form) for key, form in columns.values()]
            cells = ["-" if number is None else format(number, form) for number, form in numbers]
            table.append([name, str(count), *cells])
        # Not rich's table, which shortens numbers to fit a narrow terminal.
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        for name, *cells in table:
            self.say("  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]))
