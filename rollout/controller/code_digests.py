"""Identifies a reward, a tool or a loss by its source, with that of the modules beside it that it imports."""

import ast
import hashlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from rollout.user_code import UserCode


def code_digest(code: UserCode) -> str:
    """Nothing is run, and installed libraries are not followed."""
    if code.path:
        return _digest(code.path, code.source, code.path.parent, package="")
    module = code.setting.rpartition(":")[0]
    package = module.partition(".")[0]
    spec = find_spec(package) if package.isidentifier() and package != "__main__" else None
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    for root in (Path(place).parent for place in places if place):
        for path in _files_of(module, root):
            is_installed = root.name.endswith("-packages") or package == "rollout"
            return _digest(path, path.read_bytes(), root, package if is_installed else "")
    return "no source"  # it is compiled, or will be refused when it is loaded


@cache
def built_in_digest(reward: str) -> str:
    module = "code" if reward == "code" else "built_in"
    return code_digest(UserCode("reward", f"rollout.rewards.{module}:{reward}"))


def _digest(path: Path, source: bytes, root: Path, package: str) -> str:
    """Follows the imports that lie under `root`, and in `package` if one is given."""
    sources, waiting = {path: source}, [path]
    while waiting:
        importer = waiting.pop()
        for file in _imported_files(importer, sources[importer], root, package):
            if file not in sources:
                with suppress(OSError):  # it may be an import that is never reached
                    sources[file] = file.read_bytes()
                    waiting.append(file)
    return hashlib.sha256(b"\0".join(sources.values())).hexdigest()


def _imported_files(path: Path, source: bytes, root: Path, package: str) -> Iterator[Path]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return
    for node in nodes:
        folder, modules = root, []
        if isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules = [node.module or "", *(f"{node.module or ''}.{alias.name}" for alias in node.names)]
            folder = path.parents[min(node.level, len(path.parents)) - 1] if node.level else root
        for module in modules:
            yield from (file for file in _files_of(module, folder) if file.is_relative_to(root / package))


def _files_of(module: str, folder: Path) -> list[Path]:
    place = folder.joinpath(*module.split("."))
    return [file for file in (place / "__init__.py", Path(f"{place}.py")) if file.is_file()]
