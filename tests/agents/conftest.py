import pytest

from tests.agents.scripted import save_scripted_model


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    return save_scripted_model(tmp_path_factory.mktemp("scripted"))
