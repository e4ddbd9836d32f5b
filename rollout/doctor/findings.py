"""What a check reports."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "FAILED", "skipped"]
    detail: str
    remedy: str = ""


def judged(name: str, passed: bool, detail: str, remedy: str) -> Finding:
    return Finding(name, "ok", detail) if passed else Finding(name, "FAILED", detail, remedy)
