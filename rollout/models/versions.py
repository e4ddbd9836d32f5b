"""The releases of other packages that the project is tested with."""

import importlib
import importlib.metadata
import logging
import re
import tomllib
from functools import cache
from itertools import chain

from packaging.specifiers import SpecifierSet

from rollout.errors import RolloutError
from rollout.types import SHIPPED

logger = logging.getLogger(__name__)

# Each has an upper bound, because the project rests on something that the package does not promise to keep.
LIBRARIES = ("cuda-bindings", "flashinfer-python", "peft", "ray", "torch", "transformers")
TRAINERS = ("ms-swift", "trl", "verl")
_NAME_AND_RANGE = re.compile(r"([\w-]+)(?:\[.*\])?(.*)")  # as written, as packaging would sort the bounds


@cache
def tested_ranges() -> dict[str, str]:
    project = tomllib.loads((SHIPPED / "pyproject.toml").read_text())["project"]
    lines = chain(project["dependencies"], *project["optional-dependencies"].values())
    return dict(_NAME_AND_RANGE.findall("\n".join(lines)))


def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def is_tested(package: str, version: str) -> bool:
    return SpecifierSet(tested_ranges()[package]).contains(version, prereleases=True)


def install_advice(package: str) -> str:
    return f"Run: pip install '{package}{tested_ranges()[package]}'"


def warn_if_untested(package: str) -> None:
    version = installed_version(package)
    if version is not None and not is_tested(package, version):
        logger.warning(
            "rollout has not been tested with %s %s. %s", package, version, install_advice(package)
        )


def require_working_transformers() -> None:
    """transformers imports its parts on first use, so a broken install can pass for a broken model."""
    try:
        importlib.import_module("transformers.modeling_utils")
    except Exception as error:  # importing runs other packages' code, which can raise anything
        version = installed_version("transformers")
        # pip leaves `kernels` as it is when it downgrades transformers, which then fails on it.
        requirement = f"transformers[kernels]=={version}" if version else "transformers"
        raise RolloutError(
            f"transformers cannot be imported ({type(error).__name__}: {error}). "
            f"To install it with the packages that fit it, run: pip install '{requirement}'"
        ) from error
