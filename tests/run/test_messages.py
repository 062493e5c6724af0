"""What is printed: users' text stays text, commands can be pasted, and the closing line covers the whole run."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.cli.main import main
from harness.config.compose import Composer, as_override
from harness.terminal import command_line
from tests.support.launch import read_lines, run_json, write_lines
from tests.support.live import SMALL, as_pasted, paste
from tests.support.wandb_server import KEY, wandb_server

ESCAPE = "\x1b]0;title\x07"
AWKWARD = "-my run, [a=1] (it's é) $HOME ${x} *\\"
PIECES = [*" ,=[](){}'\"\\$*~-#!:é\x1b\n\u00a0", "${", "a", "1", "/", "auto"]


@pytest.mark.slow
@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=6).map("".join))
def test_any_text_reaches_the_config_through_the_shell_and_hydra(text):
    command = command_line(as_override("data.path", text))
    assert command.isprintable()
    assert Composer().compose(as_pasted(command))["data"]["path"] == text


def printed_commands(printed):
    return dict(re.findall(r"^  (\w[\w &]+?)  +((?:harness|wandb) .*)", printed, re.M))


@pytest.mark.slow
@pytest.mark.parametrize("name", [AWKWARD, f"a{ESCAPE}b", "auto", "~root"])
def test_the_command_that_continues_a_run_does(train, tmp_path, name):
    train(*SMALL, "train.stop_after=1", "wandb.mode=disabled")
    _, printed = train(as_override("resume", str((tmp_path / "run").rename(tmp_path / name))), "train.stop_after=2")
    assert train(*as_pasted(printed_commands(printed)["Continue"])[2:])[0] == 0
    assert run_json(tmp_path / name)["status"] == "finished"


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["sft", "dspark"])
def test_every_closing_command_runs(train, tmp_path, loss):
    small = ["model=tiny", "train.steps=2", "data.eval_max_examples=2", "loader.batch_size=2"]
    train(f"loss={loss}", *small, "hydra.run.dir=run", "train.stop_after=1")
    (tmp_path / "run").rename(tmp_path / AWKWARD)
    commands = printed_commands(train(as_override("resume", AWKWARD))[1])
    write_lines(tmp_path / "PAIRS", [{"prompt": f"{n}?", "chosen": "Yes.", "rejected": "No."} for n in range(9)])
    assert len(commands) == {"sft": 3, "dspark": 4}[loss]
    with wandb_server() as server:
        account = {"WANDB_BASE_URL": server.url, "WANDB_API_KEY": KEY}
        paste(commands.pop("Upload to W&B"), tmp_path, **account, WANDB_MODE="online")
        assert [[row["_step"] for row in rows] for rows in server.histories.values()] == [[0, 1, 2]]
    paste(commands.pop("See the curves").replace("wandb leet", "wandb leet summary"), tmp_path)
    for command in commands.values():
        paste(f"{command} {' '.join(small[1:]) if 'train' in command else ''}", tmp_path)


@pytest.mark.slow
def test_escapes_in_names_and_data_are_shown_as_text(train, tmp_path, capfd):
    folder, data = tmp_path / f"run{ESCAPE}", tmp_path / f"data{ESCAPE}.jsonl"
    write_lines(data, [{"text": f"{ESCAPE} {number}", f"field{ESCAPE}": "unread text"} for number in range(30)])
    job = [*SMALL, "data=text", as_override("data.path", str(data)), "wandb.mode=disabled"]
    client = ["+observers.x._target_=parts.Client", "+observers.x.api_key=k", as_override("+observers.x.url", ESCAPE)]
    sweep = as_override("hydra.sweep.dir", str(folder))
    outputs = [train("-m", *job, *client, "+observers.x.fails=false,true", sweep)[1]]
    for command in (["report", folder], ["export", folder / "0"], ["data", *job[:2], *job[-3:-1], "model=tiny"]):
        main(list(map(str, command)))
        outputs.append("".join(capfd.readouterr()))
    for output in [*outputs, (folder / "1/logs/rank0.log").read_text()]:
        assert ("\x1b" in output, "\x07" in output, "\\x1b" in output) == (False, False, True)


def test_after_a_resume_the_closing_line_covers_the_whole_run(train, tmp_path):
    train(*SMALL, "wandb.mode=disabled", "eval.every=3", "train.stop_after=5")
    printed, rows = train("resume=run")[1], read_lines(tmp_path / "run/metrics.jsonl")
    losses = f"Held-out loss {rows[0]['eval/loss']:.4f} -> {rows[-1]['eval/loss']:.4f}."
    assert re.search(rf"Finished 12 steps, 7 of them in [\d:]+ since the resume after step 5\. {losses}", printed)
