import pytest

from tests.launch.planning import Launch, configure


@pytest.fixture(autouse=True)
def plain_machine(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("TREADLE_TOKEN", raising=False)


@pytest.fixture
def plan(tmp_path):
    return lambda *args, **keys: Launch(tmp_path / "run", configure(*args, **keys))
