"""The commands that follow a draft's training, on one real run."""

import json
import shlex
import shutil
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import yaml
from torch.testing import assert_close

from harness.cli.main import main
from harness.distributed.world import World
from harness.engine.loss import Step
from harness.losses.draft import files
from harness.losses.draft.decoding.benchmark import Benchmark
from harness.losses.draft.files import load_draft
from harness.run.build import prepare_data
from harness.run.spec import load_config
from tests.support.completion_servers import KINDS, completion_server
from tests.support.families import save_family
from tests.support.launch import TRAIN, read_lines, run, run_ranks, write_lines
from tests.support.scenarios import settings_of


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Under FSDP, with relative paths that the commands must find from elsewhere."""
    home = tmp_path_factory.mktemp("it's here")
    save_family(home / "target", "llama")
    write_lines(home / "data.jsonl", [{"ask": f"Count to {n}.", "say": "one two " * 3} for n in range(12)])
    data = ["data.path=data.jsonl", "data.fields.prompt=ask", "data.fields.completion=say", "data.eval_fraction=0.25"]
    others = ["model.name=./target", "parallel=fsdp", "train.steps=2", "wandb.mode=disabled", "hydra.run.dir=run"]
    run_ranks(2, TRAIN, *data, *others, "loss.decode_tokens=16", cwd=home)
    return home / "run"


@pytest.fixture
def decode(trained, capsys):
    def as_json(*arguments, folder=trained):
        main(["decode", "--json", str(folder), "--max-new-tokens", "16", *map(str, arguments)])
        return json.loads(capsys.readouterr().out)

    return as_json


@pytest.fixture
def refusal(capsys):
    def message(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        assert ended.value.code
        return capsys.readouterr().err

    return message


def test_the_last_evaluation_decodes_as_the_command_does(trained, decode):
    last = read_lines(trained / "metrics.jsonl")[-1]
    result = decode()
    assert (last["eval/accepted_length"], last["eval/decode_rounds"]) == (result["accepted_length"], result["rounds"])
    assert "eval/tau_greedy" in last
    assert last["eval/accepted_length_high"] == result["accepted_length_high"]
    (table,) = (trained / "media").rglob("step2.json")
    assert json.loads(table.read_text())["rows"] == result["positions"]
    assert (result["prompts"], result["matches_target"]) == (3, True)
    assert result["speedup"] == result["tokens_per_second"] / result["target_tokens_per_second"]


def test_evaluate_decodes_and_allocates_no_feature_cache(trained, tmp_path, capsys):
    main(["evaluate", "--json", str(trained), "loss.feature_cache=true", f"data.cache_dir={tmp_path}"])
    found, last = json.loads(capsys.readouterr().out), read_lines(trained / "metrics.jsonl")[-1]
    assert found["eval/decode_rounds"] == last["eval/decode_rounds"]
    assert ((tmp_path / "tokens").exists(), list(tmp_path.glob("features*"))) == (True, [])


def test_the_last_decode_can_be_turned_off():
    config = load_config(["model=tiny", "loss.decode_prompts=0"])
    last = Step(1, 1, 0, 0, False, World())
    assert not config.loss.build(prepare_data(config, World())).evaluate(last).numbers


def test_given_prompts(decode, tmp_path):
    (text := tmp_path / "prompts.txt").write_text("One\nTwo\nThree\n")
    write_lines(table := tmp_path / "prompts.jsonl", [{"mine": "One"}, {"mine": "Two"}])
    typed = decode("--prompt", "One", "--prompt", "Two", "--show")["answers"]
    assert len(set(typed)) == 2
    assert decode("--prompts", text, "--limit", 2, "--show")["answers"] == typed
    assert decode("--prompts", table, "data.fields.prompt=mine", "--show")["answers"] == typed


def test_each_file_of_prompts_is_reported_and_all_are_pooled(decode, trained, tmp_path, capsys):
    (one := tmp_path / "[one].txt").write_text("One\nTwo\nThree\n")
    write_lines(other := tmp_path / "other.jsonl", [{"turns": ["Four", "Five"]}])
    both, alone = decode("--prompts", one, "--prompts", other, "--limit", 2), decode("--prompts", other)
    first, second = both["files"][str(one)], both["files"][str(other)]
    assert (first["prompts"], second["prompts"], both["prompts"]) == (2, 2, 4)
    assert both["rounds"] == first["rounds"] + second["rounds"]
    assert second["positions"] == alone["positions"]
    main(["decode", str(trained), f"--prompts={one}", f"--prompts={other}", "--limit=1", "--max-new-tokens=4"])
    assert "File" in capsys.readouterr().out


@pytest.mark.parametrize("layout", ["speculators", "hub"])
def test_a_draft_decodes_without_its_run(trained, decode, refusal, tmp_path, capsys, monkeypatch, layout):
    main(["export", str(trained), "--layout=speculators", "--output", str(folder := tmp_path / "draft")])
    capsys.readouterr()
    config = json.loads((folder / "config.json").read_text())
    del config["lockstep"]  # as others publish it
    name, overrides = folder, []
    if layout == "hub":
        del config["speculators_config"]["verifier"]
        name, overrides = "some-lab/draft", [f'model.name="{trained.parent}/target"']
        monkeypatch.setattr(files, "draft_folder", lambda asked, _: {name: folder}[asked])
    (folder / "config.json").write_text(json.dumps(config))
    assert decode("--prompt=One", *overrides, folder=name)["positions"] == decode("--prompt=One")["positions"]
    assert "add --prompts FILE" in refusal("decode", name)
    if overrides:
        assert "add model.name=NAME" in refusal("decode", name, "--prompt=One")


@pytest.mark.parametrize("kind", KINDS)
def test_a_server_is_measured_beside_us(decode, monkeypatch, capsys, trained, request, kind):
    monkeypatch.setattr(Benchmark, "run", spy := Mock(wraps=Benchmark.run))
    prompts = ["--prompt=One", "--prompt=Two", "--max-new-tokens=7"]
    decode(*prompts)
    decoder, ids, options, _ = spy.call_args.args
    own = {tuple(each): decoder.target_only(each, options, np.random.default_rng()).tokens for each in ids}
    drafting, alone = (completion_server(request, kind, own, per_round) for per_round in (3, 1))

    served = decode(*prompts, "--server", f"{drafting.url}/v1", "--baseline-server", alone.url)["server"]
    assert (served["name"], served["accepted_length"], served["matches_target"]) == (KINDS[kind], 3, True)
    assert served["speedup"] == served["tokens_per_second"] / served["target_tokens_per_second"]

    own[tuple(ids[1])][-1] += 1
    main(["decode", str(trained), *prompts, "--server", alone.url])
    said = capsys.readouterr()
    assert "is not speculating" in said.err
    assert "none: it is not speculating" in said.out
    assert "for 1 of 2" in said.out


def test_each_turn_of_a_prompt_is_answered(decode, tmp_path):
    write_lines(table := tmp_path / "questions.jsonl", [{"question_id": 81, "turns": ["One", "Two"]}])
    first, second = decode("--prompts", table, "--show")["answers"]
    alone = decode("--prompt", "One", "--prompt", "Two", "--show")["answers"]
    assert first == alone[0]
    assert second != alone[1], "it must see the first exchange"


def test_sampling_follows_its_seed_and_claims_no_match(decode):
    first, again, other = (decode("--temperature", 1, "--seed", seed, "--show", "--limit", 1) for seed in (0, 0, 1))
    assert first["answers"] == again["answers"] != other["answers"]
    assert first["matches_target"] is None


def test_a_saved_calibration_reaches_the_threshold(trained, decode, tmp_path, monkeypatch):
    monkeypatch.setattr(Benchmark, "run", spy := Mock(wraps=Benchmark.run))
    folder = shutil.copytree(trained, tmp_path / "run")
    raw = decode("--threshold", 0.3, folder=folder)
    fit = decode("--calibrate", folder=folder)["calibration"]
    calibrated = decode("--threshold", 0.3, folder=folder)
    assert fit["error_after"] < fit["error_before"]
    assert (raw["threshold_calibrated"], calibrated["threshold_calibrated"]) == (False, True)
    assert [call.args[2].calibration for call in spy.call_args_list] == [(), (), tuple(fit["scales"])]
    assert calibrated["matches_target"]


def test_the_report_in_words(trained, capsys):
    main(["decode", str(trained / "export"), "--max-new-tokens", "8", "--proposals", "2", "--show"])
    printed = capsys.readouterr().out
    assert "the same as the target's own" in printed
    assert [line.split()[0] for line in printed.splitlines()[-3:]] == ["Position", "1", "2"]
    assert all(character.isspace() or ord(character) >= 32 for character in printed)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--proposals", 8], "at most 7"),
        (["--threshold", 2], "0 to 1"),
        (["--threshold", 0.5, "--calibrate"], "Run it first"),
        (["--calibrate", "--prompt", "One"], "at least two"),
        (["--prompts", "absent.txt"], "matches no file"),
        (["--prompt", "a" * 3000], "leaves no room"),
        (["--baseline-server", "http://127.0.0.1:1"], "Add --server"),
        (["--server", "http://me:secret@127.0.0.1:1"], "must look like"),
        (["optim.lr=1"], "does not apply"),
        (["data.pth=x"], "Did you mean data.path"),
    ],
)
def test_mistakes_in_decode(trained, refusal, arguments, words):
    assert words in refusal("decode", trained, *arguments)


@pytest.mark.parametrize("command", ["decode", "export"])
def test_what_is_no_finished_draft_of_this_target(trained, refusal, tmp_path, command):
    assert f"Did you mean {trained}?" in refusal(command, trained.parent)
    folder = shutil.copytree(trained, tmp_path / "run")
    facts = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(facts | {"model": {"revision": "sha256:0"}}))
    assert "has changed since" in refusal(command, folder)
    shutil.rmtree(folder / "export")
    shutil.rmtree(folder / "checkpoints")
    assert "no trained model" in refusal(command, folder)
    (folder / "config.yaml").write_text(yaml.safe_dump(settings_of("loss=sft")))
    message = refusal(command, folder, *["--layout=sglang"] * (command == "export"))
    assert {"decode": "not a draft", "export": "has no layout"}[command] in message


def test_export_prints_a_command_that_a_shell_reads_back(trained, refusal, capsys):
    main(["export", str(trained)])
    lines = [shlex.split(line) for line in capsys.readouterr().out.splitlines() if line.startswith("  ")]
    command, vllm, *_, llama_cpp = lines
    assert json.loads(vllm[4])["model"] == str(trained / "export-sglang")
    assert llama_cpp[:3] == ["llama-server", "-m", str(trained / "export-sglang" / "target.gguf")]
    assert dict(zip(command[3::2], command[4::2], strict=True)) == {
        "--dtype": "bfloat16",
        "--model-path": str(trained.parent / "target"),
        "--speculative-algorithm": "DSPARK",
        "--speculative-draft-model-path": str(trained / "export-sglang"),
    }
    assert "already exists" in refusal("export", trained)


def test_a_run_folder_is_a_warm_start(trained, monkeypatch):
    monkeypatch.chdir(trained.parent)
    config = load_config(["model.name=./target", "loss.warm_start=run"])
    draft = config.loss.build(prepare_data(config, World())).draft
    assert_close(draft.state_dict(), load_draft(trained / "export").state_dict(), rtol=0, atol=0)


def test_help_imports_no_torch():
    code = """
import contextlib, sys
from harness.cli.main import main
for command in ("data", "regenerate", "decode", "export"):
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
assert "torch" not in sys.modules
"""
    assert run([sys.executable, "-c", code]).stdout.count("usage: harness") == 4
