import pytest

from rollout.workers.connection import ray_connection
from tests.training.conftest import build  # noqa: F401


@pytest.fixture(scope="module")
def one_ray():
    """Policies join it, in place of starting one each."""
    with ray_connection(None, 3):
        yield
