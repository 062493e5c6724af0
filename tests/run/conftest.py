import sys

import pytest

from harness.cli import train as launch
from harness.distributed.rendezvous import launch_stamp


@pytest.fixture
def train(tmp_path, monkeypatch, capfd):
    """Trains in this process. Returns the exit code and everything that was printed."""
    monkeypatch.chdir(tmp_path)

    def train(*arguments):
        launch_stamp.cache_clear()
        monkeypatch.setattr(sys, "argv", ["train.py", *arguments])
        with pytest.raises(SystemExit) as ended:
            launch.main()
        return ended.value.code, "".join(capfd.readouterr())

    return train
