"""Reads a YAML file of settings, and writes one that reads back the same."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any

import yaml
from omegaconf._utils import get_yaml_loader

from rollout.cli.escapes import LATEX_COMMAND, escape_all_dollars
from rollout.config.keys import (
    PROSE_KEYS,
    KeyTypes,
    flattened,
    has_keys_under,
    is_text,
    is_text_list,
    map_texts,
    set_key_of,
)
from rollout.errors import RolloutError
from rollout.redaction.secret_values import hidden_options, hide

logger = logging.getLogger(__name__)
MOST_VALUES = 100_000
_TAG = "tag:yaml.org,2002:"
_ESCAPE = re.compile(rf"(?P<meant>{LATEX_COMMAND.pattern}|\\b)|\\.")  # \b is a regex's, not a backspace
_PACKAGE_HEADER = re.compile(r"#[ \t]*@package[ \t]+(\S+)")


class ConfigFile:
    """Its defaults list is read first, since that decides under which keys its values go."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._settings: dict[str, dict[str, Any]] = {}
        with self._reading():
            self._content = path.read_bytes()
            root, defaults = self._parse()
            self.defaults: list[Any] = [] if defaults is None else _as_text(defaults) or []
        header = root and _PACKAGE_HEADER.search(root.start_mark.buffer, 0, root.start_mark.pointer)
        self.package = header[1] if header else None
        if not isinstance(self.defaults, list) or not all(map(_is_entry, self.defaults)):
            raise RolloutError(
                f"In {path}, defaults must be a list, with one NAME or GROUP: OPTION after each dash."
            )

    def settings(self, package: str, types: KeyTypes) -> dict[str, Any]:
        """Each value under its dotted key, which starts with the package."""
        if package not in self._settings:
            self._settings[package] = self._read_settings(package, types)
        return self._settings[package]

    def _read_settings(self, package: str, types: KeyTypes) -> dict[str, Any]:
        with self._reading():
            root, _ = self._parse()
            if root is None or root.tag == _TAG + "null" or root.value == []:
                return {}
            _read_as_meant(root, package, types, set())
            content = get_yaml_loader()("").construct_document(root)
            content = {package: content} if package else content
            pairs = list(flattened(content)) if isinstance(content, dict) else None
        if pairs is None:
            raise RolloutError(f"The config file {self.path} must map keys to values.")
        settings = {}
        for key, value in pairs:
            if key in settings:
                raise RolloutError(f"The config file {self.path} sets {key} twice. Keep one.")
            if value is not None or not has_keys_under(key, types):  # a section may be all comments
                settings[key] = value
        return settings

    def _parse(self) -> tuple[yaml.Node | None, yaml.Node | None]:
        """The settings, and the defaults list."""
        loader = get_yaml_loader()(self._content)
        loader.name = str(self.path)
        root = loader.get_single_node()
        _require_few_values(root)
        if not isinstance(root, yaml.MappingNode):
            return root, None
        lists = [value for name, value in root.value if name.value == "defaults"]
        if len(lists) > 1:
            raise ValueError("it has two defaults lists")
        root.value = [(name, value) for name, value in root.value if name.value != "defaults"]
        return root, lists[0] if lists else None

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # PyYAML lets out whatever a value's constructor raises
            hint = ""
            if "double-quoted" in str(error):
                hint = "\nPut text with backslashes in single quotes, where they are not escapes."
            raise RolloutError(f"Cannot read the config file {self.path}: {error}{hint}") from error


def _require_few_values(root: yaml.Node | None) -> None:
    """An alias counts as all that it stands for, so a few nested ones can stand for billions."""
    waiting, count = [root], 1
    while waiting:
        node = waiting.pop()
        if isinstance(node, yaml.CollectionNode):
            parts = [*chain(*node.value)] if isinstance(node, yaml.MappingNode) else node.value
            waiting += parts
            if (count := count + len(parts)) > MOST_VALUES:
                raise ValueError(
                    f"an alias contains itself, or the file stands for over {MOST_VALUES:,} values"
                )


def _as_text(node: yaml.Node) -> Any:
    """An option may be called 1.10 or no."""
    if isinstance(node, yaml.MappingNode):
        return {name.value: _as_text(value) for name, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [_as_text(item) for item in node.value]
    return None if node.tag == _TAG + "null" else node.value


def _is_entry(entry: Any) -> bool:
    return isinstance(entry, str) or (isinstance(entry, dict) and len(entry) == 1)


def _read_as_meant(node: yaml.Node, key: str, types: KeyTypes, seen: set[yaml.Node]) -> None:
    """Undoes YAML's guesses, before they lose the text as typed."""
    if node in seen:  # an alias
        return
    seen.add(node)
    if isinstance(node, yaml.MappingNode):
        for name, value in node.value:
            if set_key_of(key, types) and name.tag != _TAG + "merge":
                name.tag = _TAG + "str"  # a set may be called 2024 or no
            inner_key = key if name.tag == _TAG + "merge" else f"{key}.{name.value}".removeprefix(".")
            _read_as_meant(value, inner_key, types, seen)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _read_as_meant(item, key, types, seen)
    elif node.style == '"':
        _keep_latex(node, key)
    elif node.style is None and node.tag != _TAG + "null":
        # no is not False, nor 1.10 1.1
        if is_text(types.get(key)) or is_text_list(types.get(key)) or set_key_of(key, types):
            node.tag = _TAG + "str"
        elif node.tag == _TAG + "int":
            node.value = re.sub(r"^([-+]?)0+(?=\d)", r"\1", node.value)  # 010 is not octal
    if key in PROSE_KEYS and isinstance(node, yaml.ScalarNode) and node.style in (None, "'"):
        _warn_of_slips(node, key)


def _keep_latex(node: yaml.ScalarNode, key: str) -> None:
    typed = node.start_mark.buffer[node.start_mark.pointer : node.end_mark.pointer]
    if commands := [escape[0] for escape in _ESCAPE.finditer(typed) if escape["meant"]]:
        node.value = yaml.safe_load(
            _ESCAPE.sub(lambda escape: "\\" + escape[0] if escape["meant"] else escape[0], typed)
        )
        logger.warning(
            "%s: %s is kept as typed, although YAML's double quotes make an escape of %s. "
            "Use single quotes to say so, or \\x and a hex code for the control character.",
            _place(node, key),
            commands[0],
            commands[0][:2],
        )


def _warn_of_slips(node: yaml.ScalarNode, key: str) -> None:
    if node.style is None and node.end_mark.buffer.startswith(" ##", node.end_mark.pointer):
        logger.warning(
            "%s ends before ##, which starts a comment. To keep it, use quotes.", _place(node, key)
        )
    if "\\n" in LATEX_COMMAND.sub("", node.value):
        logger.warning("%s has a backslash and an n. For a line break, use double quotes.", _place(node, key))


def _place(node: yaml.Node, key: str) -> str:
    return f"{node.start_mark.name}, line {node.start_mark.line + 1}, {key}"


def config_yaml(config: Any) -> str:
    settings = hide(map_texts(escape_all_dollars, asdict(config)), hidden_options(asdict(config)))
    if settings.get("epochs"):  # which takes their place
        del settings["steps"]
    return yaml.dump(settings, Dumper=_Dumper, allow_unicode=True, sort_keys=False)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        could_be_number = re.fullmatch(r"[-+.\d][-+.\d_:eE]*", text)  # the reader knows more forms, as 1e-6
        style = '"' if not text.isprintable() or "\\n" in text else "'" if could_be_number else None
        return self.represent_scalar(_TAG + "str", text, style)

    def write_double_quoted(self, text: str, split: bool = True) -> None:
        """Control characters go in hex, so that a backspace before "oxed" cannot pass for \\boxed."""
        self.ESCAPE_REPLACEMENTS = {'"': '"', "\\": "\\"}
        if not any(LATEX_COMMAND.match(f"\\n{line}") for line in text.split("\n")[1:]):
            self.ESCAPE_REPLACEMENTS["\n"] = "n"
        super().write_double_quoted(text, split=False)


_Dumper.add_representer(str, _Dumper.represent_text)
