import json

import pytest

from harness.cli.main import main
from harness.config.compose import Composer
from tests.support.launch import OWN, ROOT


def verify(capsys, *arguments):
    with pytest.raises(SystemExit) as ended:
        main(["verify", "--json", *arguments])
    result = json.loads(capsys.readouterr().out)
    assert ended.value.code == int(not result["passed"])
    return result


def test_the_documented_example_passes_on_every_layout(capsys):
    example = ["--config-dir", str(ROOT / "examples" / "own" / "conf"), "loss=focal", "model=tiny"]
    result = verify(capsys, *example, "data.max_length=96")
    assert result["passed"], result
    assert len(result["layouts"]) == 4
    assert all(0 < layout["error"] < 1e-5 for layout in result["layouts"])


@pytest.mark.slow
@pytest.mark.parametrize("loss", Composer().choices("loss"))
def test_every_built_in_loss_passes(capsys, loss):
    assert verify(capsys, "--steps", "2", f"loss={loss}", "model=tiny")["passed"]


def test_a_local_mean_is_named(capsys):
    found = verify(capsys, *OWN, "loss.fault=local_mean")["difference"]
    assert (found["layout"], found["kind"], found["name"]) == ("one process, accumulating", "term", "error")


def test_local_rows_times_world_size_is_named(capsys):
    found = verify(capsys, *OWN, "loss.fault=rows_times_ranks")["difference"]
    assert (found["layout"], found["kind"], found["name"]) == ("three uneven ranks", "term", "error")
    assert "random" not in found["message"]


def test_the_processs_own_random_stream_is_named(capsys):
    found = verify(capsys, *OWN, "loss.fault=own_stream")["difference"]
    assert found["name"] == "error"
    assert "step.rng" in found["message"]


def test_a_rank_that_raises_on_an_empty_batch_is_named(capsys):
    found = verify(capsys, *OWN, "loss.fault=raises")["difference"]
    assert (found["layout"], found["kind"], found["rank"]) == ("three ranks, one empty", "rank", 2)
    assert "had no examples" in found["message"]
    assert "parts.py" in found["message"]


@pytest.mark.slow
def test_a_rank_that_enters_another_collective_is_named(capsys):
    found = verify(capsys, "--timeout", "3", *OWN, "loss.fault=leaves")["difference"]
    assert (found["kind"], found["ranks"]) == ("hang", [2])
    assert "different collectives" in found["message"]
