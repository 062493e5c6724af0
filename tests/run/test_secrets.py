import json
import shutil
import sys

import pytest

from harness.redaction import could_be, redact, redact_diff
from harness.run import provenance
from tests.support.launch import OWN_CONF, TRAIN, read_lines, run, run_json, write_lines
from tests.support.live import SMALL

RANDOM = "Zq7Xw2Lm9Kd4Rt6Yb1Vn8Pc3"


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        ("from the environment: {}", "only-known-by-value"),
        ("+export WANDB_API_KEY={}", "0123456789abcdef" * 2),
        ("+os.environ['HF_TOKEN'] = '{}'", "abcdefgh12345678"),
        ('+  "password": "{}"', "correct-horse!"),
        ("+observers.mine.password={}", "abc"),
        ("+observers.mine.slack_token='{}'", "two words"),
        ("+observers.mine={{url:x,token:{}}}", "made-up-value"),
        ('wandb.login(key="{}")', "0123456789abcdef" * 2),
        ("login({})", "hf_" + "a" * 34),
        ("wandb.tags=[{}]", f"sk-proj-{RANDOM}"),
        ("https://{}@example.org/data", "me:pw"),
        ("https://{}@example.org/data", "bob:p@ssword"),
        ("https://{}@example.org/data", "Zq8x7Lm2Pw9R"),
        ("could not log in with {}", "correct-horse-battery"),
        ('+API_KEY: str = "{}"', "made-up-value"),
        ('+TOKEN = b"{}"', "made-up-value"),
        ("+password   = '{}'", "1234567"),
        ('+os.getenv("WANDB_API_KEY", "{}")', "0123456789abcdef" * 2),
        ("Authorization: Basic {}", "bWU6cHcxMjM="),
        ("with {}", "glpat-aB3_x9Kq-Lm2_Zr7-wQ1"),
        ("https://example.org/data?token={}&page=2", "abc"),
        ("'https://example.org/data?page=2&X-Amz-Signature={}'", "0a%2Fb"),
        ("https://example.org/data?sv=1&sig={}#top", "0a%2Fb"),
        ("Authorization: Bearer {}", RANDOM),
        ("serve --api-key {} --port 1", RANDOM),
    ],
)
def test_secrets_are_hidden(template, secret, monkeypatch):
    monkeypatch.setenv("SOME_SERVICE_KEY", "only-known-by-value")
    monkeypatch.setenv("DB_PASSWORD_PROD", "correct-horse-battery")
    hidden = template.format("REDACTED")
    assert redact({"a": [template.format(secret)]}) == {"a": [hidden]}
    assert (redact(hidden), could_be(hidden, template.format(secret))) == (hidden, True)


@pytest.mark.parametrize(
    "text",
    [
        "data.path=sk-lakeside-survey-answers-2026/chats.jsonl",
        "sk-lakeside-survey-answers-2026",
        "sk-LakesideSurveyAnswers2026/chats.jsonl",
        "sk-llama3-8b-v2-r16-x4-run",
        "task-0123456789abcdef0123456789abcdef",
        "github_pat_notes_for_the_team_2026.txt",
        "ssh://git@example.org/repository",
        "https://example.org/data?page=2&monkey=3",
        "+observers.mine.api_key=${oc.env:MY_KEY}",
        "+data.template_args.eos_token=end_of_the_text",
        "+observers.mine.pool_token=mean",
        "outputs/max_token=512/run",
        "data.path='lake/partition_key=3fa85f6457174562b3fc/x.jsonl'",
        'f"https://{user}:{password}@example.org/?token={token}"',
        '{"token": "assistant", "names": ["password", "username"]}',
        'text.startswith("-----BEGIN RSA PRIVATE KEY-----") or other',
        "the messages of data/train",
        "api_key = read_the_key(path)",
    ],
)
def test_what_only_resembles_a_secret_is_kept(text, monkeypatch):
    for name, value in {"DATASET_KEY": "messages", "TOKEN_DIR": "data/train", "HF_TOKEN_PATH": "data/train"}.items():
        monkeypatch.setenv(name, value)
    assert redact(text) == text


def test_a_secret_key_of_the_config_is_hidden_and_honest_ones_are_not():
    honest = {"mask_token_id": 5, "eos_token": "<|endoftext|>", "sort_key": "created_at", "commit": "a" * 40}
    secret = {"api_key": "x", "token": "abc", "password": 12345678, "key": RANDOM}
    assert redact(secret | honest) == dict.fromkeys(secret, "REDACTED") | honest


def test_a_diff_loses_its_secrets_and_keeps_its_code():
    code = "diff --git a/a.py b/a.py\n+password = args.password\n+connect(token=next_token_ids)\n+password = '{0}'\n"
    diff = code + "diff --git a/a.yaml b/a.yaml\n+password: {0}\n"
    assert redact_diff(diff.format("correcthorse")) == diff.format("REDACTED")


def leaks(folder, *secrets):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return [(str(path), secret) for path in files for secret in secrets if secret.encode() in path.read_bytes()]


CLIENT = ["+observers.mine._target_=parts.Client", "train.steps=3"]
IN_URL = "+observers.mine.url='https://example.org/hook?page=1&token=made-up-three'"
SWEEP = ["-m", *SMALL, *CLIENT, "+observers.mine.api_key=made-up-one,made-up-two", IN_URL, "hydra.sweep.dir=sweep"]


@pytest.mark.slow
def test_no_file_of_a_sweep_holds_a_token(train, tmp_path, monkeypatch):
    diff = "diff --git a/a.py b/a.py\n+URL = 'https://example.org/?key=made-up-four'\n+connect('made-up-one')\n"
    monkeypatch.setattr(provenance, "code_state", lambda: provenance.CodeState("0" * 40, diff))
    code, printed = train(*SWEEP, "+observers.mine.fails=false,true", "hydra.output_subdir=.hydra")
    assert (code, "made-up" in printed) == (1, False)
    kinds = (
        "multirun.yaml",
        "0/.hydra/overrides.yaml",
        "0/code.diff",
        "wandb/offline-run-*/files/media/table/sweep/jobs*",
        "1/logs/rank0.log",
    )
    for kind in kinds:
        assert b"REDACTED" in next(tmp_path.glob(f"sweep/{kind}")).read_bytes()
    assert leaks(tmp_path, "made-up") == []
    assert [row["seeds"] for row in json.loads((tmp_path / "sweep/sweep.json").read_text())["rankings"][0]["rows"]] == [
        1,
        1,
    ]
    assert read_lines(tmp_path / "sweep/0/metrics.jsonl")[-1]["own/key_length"] == len("made-up-one")


@pytest.mark.slow
def test_nor_does_one_of_a_sweep_under_submitit(tmp_path):
    run([sys.executable, TRAIN, *SWEEP, "hydra/launcher=submitit_local"], cwd=tmp_path)
    assert [job["status"] for job in json.loads((tmp_path / "sweep/sweep.json").read_text())["jobs"]] == [
        "finished"
    ] * 2
    assert leaks(tmp_path, "made-up-one", "made-up-two") == []


def test_a_resume_asks_for_a_hidden_value_by_name(train, tmp_path):
    train(*SMALL, *CLIENT, "+observers.mine.api_key=made-up-five", "train.stop_after=1", "wandb.mode=disabled")
    code, printed = train("resume=run")
    assert (code, "Add observers.mine.api_key=... to this command" in printed) == (2, True)
    assert train("resume=run", "observers.mine.api_key=made-up-five")[0] == 0
    assert {row["own/key_length"] for row in read_lines(tmp_path / "run/metrics.jsonl")} == {len("made-up-five")}
    assert (leaks(tmp_path, "made-up-five"), run_json(tmp_path / "run")["resumes"][0]["changed"][1:]) == ([], [])


@pytest.mark.slow
def test_a_resume_reads_a_secret_from_its_config_file_again(train, tmp_path, monkeypatch):
    monkeypatch.setenv("MINE", "made-up-six")
    shutil.copytree(OWN_CONF, tmp_path / "conf")
    recipe = "# @package _global_\nobservers:\n  mine:\n    _target_: parts.Client\n    api_key: ${oc.env:MINE}\n"
    (tmp_path / "conf/experiment/mine.yaml").write_text(recipe)
    shutil.copy(f"{OWN_CONF}/../parts.py", tmp_path)
    train("--config-dir", "conf", *SMALL[2:], "experiment=mine", "train.stop_after=1", "wandb.mode=disabled")
    assert train("resume=run")[0] == 0
    assert {row["own/key_length"] for row in read_lines(tmp_path / "run/metrics.jsonl")} == {len("made-up-six")}
    assert leaks(tmp_path, "made-up-six") == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sk-lakeside-survey-answers-2026", "REDACTED-answers"])
def test_a_path_that_resembles_a_secret_is_recorded_and_resumes(train, tmp_path, name):
    (tmp_path / name).mkdir()
    write_lines(tmp_path / name / "chats.jsonl", [{"text": f"Line {number} of them."} for number in range(30)])
    train(*SMALL, "data=text", f"data.path={name}/chats.jsonl", "train.stop_after=1", "wandb.mode=disabled")
    assert f"path: {name}/chats.jsonl" in (tmp_path / "run/config.yaml").read_text()
    assert train("resume=run")[0] == 0


@pytest.mark.slow
def test_a_run_whose_path_an_earlier_version_hid_resumes_once_it_is_given(train, tmp_path):
    write_lines(tmp_path / "lakeside.jsonl", [{"text": f"Line {number} of them."} for number in range(30)])
    train(*SMALL, "data=text", "data.path=[lakeside.jsonl]", "train.stop_after=1", "wandb.mode=disabled")
    record = {key: value for key, value in run_json(tmp_path / "run").items() if key != "hidden"}
    (tmp_path / "run/run.json").write_text(json.dumps(record))
    for path in (tmp_path / "run/run.json", tmp_path / "run/config.yaml"):
        path.write_text(path.read_text().replace("lakeside", "REDACTED"))
    assert "Add data.path=... to this command" in train("resume=run")[1]
    assert train("resume=run", "data.path=[lakeside.jsonl]")[0] == 0
