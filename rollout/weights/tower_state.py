"""Knows whether an engine's vision tower has real values, since an update may leave any of it out."""

from collections.abc import Collection

from rollout.errors import list_some
from rollout.weights.layout import Layout


class TowerState:
    def __init__(self, layout: Layout) -> None:
        self._names = layout.tower
        self._lacking = set(layout.tower)
        self._is_dummy = False

    @property
    def obstacle(self) -> str | None:
        if not self._lacking or self._is_dummy:
            return None
        return (
            f"The engine has no real values for {list_some(sorted(self._lacking))} of its vision tower. "
            "Start it on files that have them, or send them in an update."
        )

    def commit(self, written: Collection[str], are_dummy: bool) -> None:
        """Dummy values go only with dummy weights, or they would stand in for a trainer's without a word."""
        self._is_dummy = are_dummy
        if not are_dummy:
            self._lacking -= set(written)

    def abandon(self, written: Collection[str]) -> None:
        self._lacking |= self._names.intersection(written)
