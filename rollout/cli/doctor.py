"""`rollout doctor`: runs every check, whatever the ones before it found."""

from collections.abc import Callable, Iterator

from rollout.doctor.findings import Finding
from rollout.doctor.installation import check_compilers, check_driver
from rollout.doctor.sharing import check_sharing
from rollout.doctor.trial import check_engine
from rollout.doctor.versions import check_versions
from rollout.engine.sizing import choose_device
from rollout.errors import RolloutError
from rollout.tracking.terminal import printable


def doctor(device_name: str) -> None:
    device = choose_device(device_name)
    checks: dict[str, Callable[[], Iterator[Finding]]] = {
        "versions": check_versions,
        "driver": lambda: check_driver(device),
        "compilers": lambda: check_compilers(device),
        "sharing": lambda: check_sharing(device),
        "engine": lambda: check_engine(device),
    }
    failed = []
    for name, check in checks.items():
        for finding in _findings(name, check):
            remedy = f"\n{'':<9}{finding.remedy}" if finding.remedy else ""
            print(printable(f"{finding.status:<9}{finding.name:<23}{finding.detail}{remedy}"), flush=True)
            failed += [finding.name] * (finding.status == "FAILED")
    if failed:
        raise RolloutError(f"These checks failed: {', '.join(failed)}.")


def _findings(name: str, check: Callable[[], Iterator[Finding]]) -> Iterator[Finding]:
    try:
        yield from check()
    except Exception as error:  # a broken installation can raise anything
        remedy = "Mend the failures above first. If there are none, reinstall rollout in a new environment."
        yield Finding(name, "FAILED", f"{type(error).__name__}: {error}", remedy)
