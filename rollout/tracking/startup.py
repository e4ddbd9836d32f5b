"""Times the start of a job, part by part."""

import time
from collections import defaultdict
from collections.abc import Callable


class Startup:
    """Parts start side by side, so each has the seconds for which the job waited on it."""

    def __init__(self) -> None:
        self.show_wait: Callable[[str], None] = lambda part: None
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._part, self._since = "checks", time.perf_counter()

    def wait_for(self, part: str) -> None:
        """Until the next call, or the `end`."""
        if part != self._part:
            self._count()
            self._part = part
            self.show_wait(part)

    def end(self, say: Callable[[str], None]) -> dict[str, float]:
        """Returns the metrics."""
        self._count()
        total = sum(self._seconds.values())
        parts = ", ".join(f"{part} {seconds:.1f}" for part, seconds in self._seconds.items())
        say(f"Started in {total:.1f} s: {parts}")
        return {"time/start": total} | {
            f"time/start/{part.lower().replace(' ', '_')}": seconds for part, seconds in self._seconds.items()
        }

    def _count(self) -> None:
        since, self._since = self._since, time.perf_counter()
        self._seconds[self._part] += self._since - since
