import pytest
import torch


@pytest.fixture
def one_thread():
    """For thousands of tiny steps, which torch's threads slow down many times over on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
