import os

import pytest
import torch

from tests.agents.scripted import save_scripted_model
from tests.cards import CARDS, imitate_older_card
from tests.models import SMOLLM2, save_tiny_model
from tests.nccl.ranks import nccl_settings, ray_with_two_gpus

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when a kernel is defined


def pytest_addoption(parser):
    parser.addoption("--card", type=int, choices=(80, 86, 89), help="run GPU tests as on this older card")


def pytest_configure(config):
    if os.environ.get("TRITON_INTERPRET") == "1":
        from tests.interpreter import speed_up_the_interpreter  # Triton reads that variable as it loads

        speed_up_the_interpreter()
    if capability := config.getoption("card"):
        imitate_older_card(pytest.MonkeyPatch(), CARDS[capability])


def pytest_collection_modifyitems(items):
    # Long files first, or one core would end the run alone with one of them.
    long_files = {item.path for item in items if item.get_closest_marker("thorough")}
    items.sort(key=lambda item: item.path not in long_files)
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def nccl(monkeypatch, tmp_path_factory, record_property):
    with nccl_settings(monkeypatch, tmp_path_factory.mktemp("nccl"), record_property):
        yield


@pytest.fixture
def two_ray_gpus(nccl, monkeypatch, tmp_path_factory):
    with ray_with_two_gpus(monkeypatch, tmp_path_factory.mktemp("home")) as node:
        yield node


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
