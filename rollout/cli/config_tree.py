"""Finds a command's config files, ours and the user's, and has Hydra put them in order."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from rollout.cli.config_files import ConfigFile
from rollout.cli.hydra_internals import expand_defaults
from rollout.config import CONFIG_FOLDER
from rollout.config.keys import KeyTypes, has_keys_under, key_types
from rollout.errors import RolloutError

GROUPS = ("algorithm", "recipe")
_ROOT, _BASE = "<command>", "<defaults>"
# A user's file of such a name once replaced ours, and must not be passed over in silence.
_FORMER_DEFAULTS = ("shared/model_and_engine", "shared/rows", "shared/rewards", "shared/episodes")
_GROUP_WORD = re.compile(r"[+~]?(?P<group>[\w-]+(?:/[\w-]+)*)(?:@[\w.]*)?(?:=(?P<option>.*))?")


@dataclass(frozen=True)
class UserConfigs:
    """What --config, --config-dir, --config-path and --config-name give."""

    files: Sequence[Path] = ()
    dirs: Sequence[Path] = ()
    path: Path | None = None
    name: str | None = None


@dataclass(frozen=True)
class Layer:
    settings: Mapping[str, Any]
    """Under dotted keys."""
    file: Path | None = None
    """None for an override."""
    package: str = ""

    @property
    def is_ours(self) -> bool:
        return self.file is not None and self.file.is_relative_to(CONFIG_FOLDER)


class ConfigTree:
    """The command's defaults always come first, whether or not a defaults list names them."""

    def __init__(self, command: str, schema: type, user: UserConfigs) -> None:
        self.defaults = OmegaConf.structured(schema)
        """Made once, so that the runs of a sweep share the default output_dir."""
        self.types: KeyTypes = key_types(schema)
        self.started = datetime.now()
        """For ${now:...}, which must be the same in every run of a sweep."""
        self._command = command
        self._files: dict[Path, ConfigFile] = {}
        self._declared_groups: set[str] = set()
        self._first_folder = _folder("--config-path", user.path) if user.path else None
        self._folders = [self._first_folder] if self._first_folder else []
        self._folders += [_folder("--config-dir", folder) for folder in user.dirs]
        # By the names that Hydra knows them by, in which a slash would mean a group.
        base = CONFIG_FOLDER / f"{command}.yaml"
        self._given = {_BASE: base} if base.exists() else {}
        if primary := user.name or (command if user.path else None):
            self._add_primary(primary.removesuffix(".yaml"))
        for number, path in enumerate(user.files):
            self._given[f"<file {number}>"] = path = Path(os.path.expanduser(path))
            if self._file(path).defaults:
                self._folders.append(path.parent)

    def is_group_override(self, word: str) -> bool:
        """Such as +experiment=long. A folder with a setting's name counts only if it has the option."""
        found = _GROUP_WORD.fullmatch(word)
        if not found or word.lstrip("+").partition("=")[0] in GROUPS:
            return False
        group = found["group"]
        if group in self.types or str(found["option"]).startswith("{"):
            return found["option"] in self.options(group)
        return group in GROUPS or any((folder / group).is_dir() for folder in self._folders)

    def layers(self, group_overrides: Sequence[str], overrides: Sequence[Mapping[str, Any]]) -> list[Layer]:
        """Later wins. The keys that choose an option of one of our groups are taken out."""
        choices: dict[str, Any] = {}
        for settings in overrides:
            choices |= self._choices(settings)
        if self._command != "train":  # which alone has a recipe to take away
            choices = {group: option for group, option in choices.items() if option is not None}
        self._declared_groups.clear()
        try:
            words = [*map(_as_override, choices, choices.values()), *map(_quoted, group_overrides)]
            order, options = expand_defaults(self, _ROOT, words)
        except RolloutError as error:
            message = str(error).replace(f"In '{_ROOT}': ", "").replace(_BASE, self._command)
            for name, path in self._given.items():
                message = message.replace(name, str(path))
            raise RolloutError(message) from None

        layers, spelled_out = [], None
        for name, package in order:
            if name == _ROOT:
                continue
            path = self._path(name)
            given = self._file(path).settings(package, self.types)
            settings = self._without_choices(given) if self._may_choose(name) else given
            if len(settings) < len(given) and has_keys_under("algorithm", settings):
                spelled_out = self._choices(given).get("algorithm", spelled_out)
            layers.append(Layer(settings, path, package))
        if spelled_out not in (None, options.get("algorithm")):
            raise RolloutError(
                f"The algorithm is both {spelled_out} and {options['algorithm']}, and the config file's "
                "algorithm keys would win over the latter's. Take them out of the file."
            )
        for name in _FORMER_DEFAULTS if self._first_folder else ():
            if (found := self._search(name)) and found not in self._files:
                raise RolloutError(
                    f"Nothing reads {found}. List /{name} in your config's defaults, or move it."
                )
        return layers + [Layer(self._without_choices(settings)) for settings in overrides]

    def exists(self, name: str) -> bool:
        return name == _ROOT or name in self._given or self._search(name, CONFIG_FOLDER) is not None

    def options(self, group: str) -> list[str]:
        folders = [folder / group for folder in (*self._folders, CONFIG_FOLDER)]
        return sorted({path.stem for folder in folders for path in folder.glob("*.yaml")})

    def outline(self, name: str) -> tuple[list[Any], str | None]:
        if name == _ROOT:
            return list(self._given), None
        file = self._file(self._path(name))
        if name == _BASE:  # Hydra goes through a list backwards, so it has seen the user's files by now
            return [entry for entry in file.defaults if _target(entry) not in self._declared_groups], None
        defaults = self._without_base(file)
        self._declared_groups |= {_target(entry) for entry in defaults} & set(GROUPS)
        if self._may_choose(name):
            choices = self._choices(file.settings("", self.types))
            defaults += [{f"override /{group}": option} for group, option in choices.items()]
        return defaults, "_global_" if name in self._given else file.package

    def _add_primary(self, name: str) -> None:
        if path := self._search(name):
            self._given[name] = path
        elif name != self._command or self._first_folder:
            folders = ", ".join(map(str, self._folders)) or "no folder"
            raise RolloutError(
                f"Cannot find {name}.yaml, having looked in {folders}. Name the config with --config-name, "
                "and its folder with --config-dir."
            )

    def _path(self, name: str) -> Path:
        path = self._given.get(name) or self._search(name, CONFIG_FOLDER)
        assert path is not None
        return path

    def _search(self, name: str, *more_folders: Path) -> Path | None:
        candidates = [
            folder / f"{name.removesuffix('.yaml')}.yaml" for folder in (*self._folders, *more_folders)
        ]
        found = list({path.resolve(): path for path in candidates if path.is_file()}.values())
        if len(found) > 1 and not (self._first_folder and candidates[0].is_file()):
            raise RolloutError(
                f"The config {name} is both {found[0]} and {found[1]}. Rename yours, or give the folder "
                "that should win as --config-path."
            )
        return found[0] if found else None

    def _file(self, path: Path) -> ConfigFile:
        """Read once, as it may be a pipe, and a sweep should not repeat its warnings."""
        if path not in self._files:
            self._files[path] = ConfigFile(path)
        return self._files[path]

    def _without_base(self, file: ConfigFile) -> list[Any]:
        is_base = [isinstance(entry, str) and _target(entry) == self._command for entry in file.defaults]
        if any(is_base[1:]):
            raise RolloutError(
                f"In {file.path}, {self._command} must be first in the defaults list. Its values are the "
                "defaults, which cannot win over what comes before it."
            )
        return file.defaults[sum(is_base) :]

    def _may_choose(self, name: str) -> bool:
        """Whether its keys are at the top level, where `algorithm: ppo` chooses an option."""
        package = self._file(self._path(name)).package
        return name in self._given or package == "_global_" or (package is None and "/" not in name)

    def _choice_keys(self, settings: Mapping[str, Any]) -> dict[str, str]:
        """As a mere label, algorithm.name=ppo would still run GRPO. A shown config needs no option's file."""
        keys = {group: group for group in GROUPS if group in settings and settings[group] != {}}
        if "algorithm.name" in settings and "algorithm.name" in self.types:
            is_whole = all(key in settings for key in self.types if key.startswith("algorithm."))
            if settings["algorithm.name"] in self.options("algorithm") or not is_whole:
                keys["algorithm.name"] = "algorithm"
        return keys

    def _choices(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        options = {group: settings[key] for key, group in self._choice_keys(settings).items()}
        return {group: _as_option(group, option) for group, option in options.items()}

    def _without_choices(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        keys = self._choice_keys(settings)
        return {key: value for key, value in settings.items() if key not in keys}


def _folder(flag: str, path: Path) -> Path:
    folder = Path(os.path.expanduser(path))
    if not folder.is_dir():
        raise RolloutError(f"{flag} must be a folder, and {path} is not one. Give a single file as --config.")
    return folder


def _target(entry: str | dict[str, Any]) -> str:
    """The config or group that an entry of a defaults list names."""
    name = entry if isinstance(entry, str) else next(iter(entry))
    return name.removeprefix("/").removesuffix(".yaml").removesuffix("@_global_").removesuffix("@_here_")


def _as_option(group: str, value: Any) -> str | list[str] | None:
    """Only the recipe may be none."""
    if isinstance(value, list):
        return [str(option) for option in value]
    if value in (None, "", "null"):
        return None if group == "recipe" else "null"
    return str(value)


def _quoted(word: str) -> str:
    """Or Hydra would refuse an option such as 1, and pass over a,b as a sweep."""
    group, _, option = word.partition("=")
    is_ready = not option or re.fullmatch(r"""\[[^][]*\]|'[^']*'|"[^"]*\"""", option)
    return word if is_ready else f"{group}={option!r}"


def _as_override(group: str, option: str | list[str] | None) -> str:
    return f"~{group}" if option is None else f"{group}={option!r}"
