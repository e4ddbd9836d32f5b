"""Checks the installed packages against the releases that the project is tested with."""

import platform
from collections.abc import Iterator

from rollout.doctor.findings import Finding, judged
from rollout.errors import RolloutError
from rollout.models import versions


def check_versions() -> Iterator[Finding]:
    yield Finding("python", "ok", platform.python_version())
    for package in versions.LIBRARIES:
        yield _judge(package, versions.installed_version(package))
    yield from _check_trainers()
    try:
        versions.require_working_transformers()
    except RolloutError as error:
        yield Finding("transformers import", "FAILED", "broken", str(error))


def _check_trainers() -> Iterator[Finding]:
    installed = {name: version for name in versions.TRAINERS if (version := versions.installed_version(name))}
    for package, version in installed.items():
        # ms-swift and veRL bring an old TRL for their own use.
        if package == "trl" and len(installed) > 1 and not versions.is_tested(package, version):
            needed = versions.tested_ranges()[package]
            detail = f"{version}, taken to be another trainer's; TRL's adapter needs {needed}"
            yield Finding(package, "skipped", detail)
        else:
            yield _judge(package, version)


def _judge(package: str, version: str | None) -> Finding:
    if version is None:
        return Finding(package, "FAILED", "not installed", versions.install_advice(package))
    remedy = f"This release has not been tested. {versions.install_advice(package)}"
    return judged(package, versions.is_tested(package, version), version, remedy)
