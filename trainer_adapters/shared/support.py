"""Names the trainer releases and settings that an adapter cannot honour."""

import inspect
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rollout import Engine, RolloutError
from rollout.errors import require_choice
from rollout.models.versions import tested_ranges

logger = logging.getLogger(__name__)

# Weights and adapters always come from the trainer, so there is nothing to load.
ENGINE_OPTIONS = [
    name
    for name in inspect.signature(Engine).parameters
    if name not in ("model", "load_format", "adapter", "shared_base", "tensor_parallel_group")
]


def require_names(package: str, owner: Any, names: Iterable[str]) -> None:
    """For the names that an adapter rests on and that the trainer does not promise to keep."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise RolloutError(
            f"{getattr(owner, '__name__', owner)} has no {', '.join(missing)}, which this adapter needs. "
            f"It supports {package}{tested_ranges()[package]}."
        )


def refuse_unsupported(needs: Mapping[str, bool]) -> None:
    """`needs` maps each required setting, in the trainer's own spelling, to whether it holds."""
    if unmet := [need for need, holds in needs.items() if not holds]:
        raise RolloutError(f"The rollout engine cannot run these settings. It needs: {'; '.join(unmet)}.")


def warn_ignored(settings: Sequence[str]) -> None:
    """For settings that change no result, in the trainer's own spelling. Call it on one rank."""
    if settings:
        logger.warning(
            "The rollout engine ignores these settings, which affect only speed or logging: %s.",
            ", ".join(settings),
        )


def check_options(options: Mapping[str, Any], extra: Iterable[str] = ()) -> None:
    for name in options:
        require_choice("Each option of the rollout engine", name, [*ENGINE_OPTIONS, *extra])
