import os

import pytest
import torch

from tests.agents.scripted import save_scripted_model
from tests.models import SMOLLM2, save_tiny_model

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def flashinfer_for_few_rows(monkeypatch):
    """It otherwise decodes only steps larger than most tests have."""
    monkeypatch.setattr("rollout.ops.flashinfer_attention.FLASHINFER_ROWS", range(1024))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(architecture, **options) is the folder of a random model that transformers saved."""
    folders = {}

    def folder_of(architecture="qwen3", **options):
        key = repr((architecture, sorted(options.items())))
        if key not in folders:
            folders[key] = save_tiny_model(tmp_path_factory.mktemp(architecture), architecture, **options)
        return folders[key]

    return folder_of


@pytest.fixture(scope="session")
def smollm2():
    return os.environ.get("ROLLOUT_TEST_SMOLLM2", SMOLLM2)


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    return save_scripted_model(tmp_path_factory.mktemp("scripted"))
