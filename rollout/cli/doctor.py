"""`rollout doctor`: runs every check, whatever the ones before it found."""

from collections.abc import Callable, Iterator, Sequence

from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.doctor.findings import Finding
from rollout.doctor.installation import check_compilers, check_driver
from rollout.doctor.sharing import check_sharing
from rollout.doctor.trial import check_engine
from rollout.doctor.versions import check_versions
from rollout.engine.sizing import choose_device
from rollout.errors import RolloutError, require_choice, require_number
from rollout.tracking.terminal import printable

WORKER_KEYS = ("workers", "tensor_parallel", "ray.address", "ray.cpus_per_worker", "sync.transport")
BACKEND_KEY = "engine.backend"
DEADLINE_S = 600
DEADLINES = (
    "recovery.start_timeout_s",
    "recovery.engine_timeout_s",
    "recovery.trainer_timeout_s",
    "ray.placement_timeout_s",
)


def doctor(device_name: str, overrides: Sequence[str], deadline_s: float) -> None:
    device = choose_device(device_name)
    config = _config(device_name, overrides, deadline_s) if overrides else None
    backend = config.engine.backend if config else "auto"
    tries_workers = any(override.partition("=")[0] in WORKER_KEYS for override in overrides)
    checks: dict[str, Callable[[], Iterator[Finding]]] = {
        "versions": check_versions,
        "driver": lambda: check_driver(device),
        "compilers": lambda: check_compilers(device, backend),
        "sharing": lambda: check_sharing(device),
        "engine": lambda: check_engine(device, backend),
        "workers": lambda: _check_workers(config if tries_workers else None),
    }
    failed = []
    for name, check in checks.items():
        for finding in _findings(name, check):
            remedy = f"\n{'':<9}{finding.remedy}" if finding.remedy else ""
            print(printable(f"{finding.status:<9}{finding.name:<22} {finding.detail}{remedy}"), flush=True)
            if finding.status == "FAILED":
                failed.append(finding.name)
    if failed:
        raise RolloutError(f"These checks failed: {', '.join(failed)}.")


def _config(device_name: str, overrides: Sequence[str], deadline_s: float) -> TrainConfig:
    require_number("--deadline", deadline_s, 3, 1e7)
    for override in overrides:
        require_choice("Each key of rollout doctor", override.partition("=")[0], (*WORKER_KEYS, BACKEND_KEY))
    settings = [
        f"device={device_name.partition(':')[0]}",
        f"prompts_per_step={2**31}",  # no step is drawn, so it must not limit the workers
        *(f"{key}={deadline_s}" for key in DEADLINES),
    ]
    return load_config("train", TrainConfig, [*settings, *overrides])


def _check_workers(config: TrainConfig | None) -> Iterator[Finding]:
    if config is None:
        yield Finding("workers", "skipped", "give workers=N and tensor_parallel=M to try them over Ray")
        return
    from rollout.doctor.workers import check_workers  # imports Ray

    yield from check_workers(config)


def _findings(name: str, check: Callable[[], Iterator[Finding]]) -> Iterator[Finding]:
    try:
        yield from check()
    except RolloutError as error:
        yield Finding(name, "FAILED", "refused", str(error))
    except Exception as error:  # a broken installation can raise anything
        remedy = "Mend the failures above first. If there are none, reinstall rollout in a new environment."
        yield Finding(name, "FAILED", f"{type(error).__name__}: {error}", remedy)
