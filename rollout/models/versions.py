"""The releases of other packages that the project is tested with. pyproject.toml has the same ranges."""

import importlib
import importlib.metadata
import logging

from packaging.specifiers import SpecifierSet

from rollout.errors import RolloutError

logger = logging.getLogger(__name__)

# Each has an upper bound, because the project rests on something that the package does not promise to keep.
LIBRARIES = {
    "cuda-bindings": ">=12.9,<13.6",
    "flashinfer-python": "==0.7.6.post1",
    "peft": ">=0.18,<0.23",
    "ray": ">=2.61,<2.62",
    "torch": ">=2.11,<2.15",
    "transformers": ">=5.10,<5.28",
}
TRAINERS = {
    "ms-swift": ">=4.6,<4.7",
    "trl": ">=1.20,<1.22",
    "verl": ">=0.9.1,<0.9.2",
}
TESTED = LIBRARIES | TRAINERS


def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def is_tested(package: str, version: str) -> bool:
    return SpecifierSet(TESTED[package]).contains(version, prereleases=True)


def install_advice(package: str) -> str:
    return f"Run: pip install '{package}{TESTED[package]}'"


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
