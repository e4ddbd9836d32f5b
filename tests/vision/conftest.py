from functools import cache

import pytest

from tests.policy.conftest import one_ray  # noqa: F401
from tests.training.conftest import build, fused_dtype  # noqa: F401
from tests.vision.families import Reference, save_tiny_vision_model


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """seeing(family) is the folder of a random model with vision, and its processor."""

    @cache
    def folder_of(family="qwen3_vl", seed=0):
        return save_tiny_vision_model(tmp_path_factory.mktemp(family), family, seed)

    return folder_of


@pytest.fixture(scope="session")
def reference(seeing):
    return cache(lambda *arguments: Reference(seeing(*arguments)))
