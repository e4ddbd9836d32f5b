"""Writes HTML from the templates beside this file. Whatever they are given stays text."""

from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from rollout.images.marks import images_in
from rollout.tracking.conversation import branches_of
from rollout.tracking.logs import replace_file
from rollout.tracking.terminal import as_json, as_text, printable


def write_page(path: Path, template: str, **values: Any) -> None:
    replace_file(path, _templates().get_template(template).render(values))


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters["text"] = lambda value: printable(as_text(value))
    environment.filters["json"] = lambda value: printable(as_json(value))
    environment.filters["branches"] = branches_of
    environment.filters["images_in"] = images_in
    return environment
