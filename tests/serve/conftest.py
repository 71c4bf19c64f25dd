import pytest

from tests.serve.hosting import Model
from tests.support.scripted import scripted_server


@pytest.fixture
async def model():
    model = Model()
    async with scripted_server(model) as server:
        model.base_url, model.requests = server.base_url, server.requests
        yield model


@pytest.fixture(autouse=True)
def no_secret(monkeypatch):
    monkeypatch.delenv("TREADLE_TOKEN", raising=False)
