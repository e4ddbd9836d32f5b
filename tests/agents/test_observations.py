from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from enum import Enum

import numpy as np
import pytest
import torch

from rollout.episodes.observations import as_observation


class Sky(Enum):
    CLEAR = "clear"


@dataclass
class Weather:
    sky: Sky
    day: date


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("é", "é"),
        (None, "null"),
        (np.int64(5), "5"),
        (np.bool_(True), "true"),
        (np.float32(0.1), "0.1"),
        (np.array([[1.5, np.nan]]), "[[1.5, null]]"),
        (np.array(["a", "b"]), '["a", "b"]'),
        (np.datetime64("2024-01-02"), "2024-01-02"),
        (torch.tensor([1, 2]), "[1, 2]"),
        ({date(2024, 1, 2): np.int8(3)}, '{"2024-01-02": 3}'),
        ({np.int64(1): (1, 2), (0, 1): {10, 9}}, '{"1": [1, 2], "[0, 1]": [9, 10]}'),
        ([datetime(2024, 1, 2, 3, 4), Decimal("2.50"), b"ok"], '["2024-01-02T03:04:00", 2.5, "ok"]'),
        (Weather(Sky.CLEAR, date(2024, 1, 2)), '{"sky": "clear", "day": "2024-01-02"}'),
    ],
)
def test_a_result_becomes_plain_json(value, text):
    assert as_observation(value) == text
