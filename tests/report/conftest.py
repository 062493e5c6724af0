import pytest
import wandb

from tests.support.wandb_server import wandb_server


@pytest.fixture
def server(monkeypatch, tmp_path):
    with wandb_server() as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        monkeypatch.delenv("WANDB_MODE")
        wandb.teardown()
        yield server
        wandb.teardown()
