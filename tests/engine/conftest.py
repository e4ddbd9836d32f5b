import os
import sys
from pathlib import Path

import pytest
import torch

from rollout.ops import requirements, selection


@pytest.fixture(params=["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "triton"))])
def device(request, monkeypatch, tmp_path):
    """The last is a GPU with the Triton back end, and with neither nvcc nor FlashInfer in reach."""
    if request.param == "cuda":
        request.getfixturevalue("flashinfer_for_few_rows")
    if request.param != "triton":
        return request.param
    folders = [folder for folder in os.get_exec_path() if not Path(folder, "nvcc").exists()]
    monkeypatch.setenv("PATH", os.pathsep.join(folders))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    for module in ("flashinfer", "rollout.ops.flashinfer_attention"):
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr(selection, "DEFAULT_GPU_BACKEND", "triton")
    assert requirements.find_nvcc() is None
    return "cuda"


@pytest.fixture
def one_thread():
    """For thousands of tiny steps, which torch's threads slow down many times over on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
