"""The walk-throughs in docs/ work as pasted. Their `sh` blocks are run, with smaller sizes put in."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.launch import ROOT, environment, read_lines, run, run_json, write_lines

pytestmark = pytest.mark.slow


def page(name):
    return (ROOT / "docs" / f"walkthrough-{name}.md").read_text()


def blocks(text, language="sh"):
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.M | re.S)


def paste(commands, folder, smaller):
    """Runs the blocks in one shell, and returns what each printed."""
    script = "echo END-OF-BLOCK\n".join(commands)
    script = script.replace("--standalone", "--standalone --local-addr=127.0.0.1")
    for old, new in smaller.items():
        assert old in script
        script = script.replace(old, new)
    path = f"{Path(sys.executable).parent}:{environment()['PATH']}"
    env = environment(PATH=path, CUDA_VISIBLE_DEVICES="")  # so that `harness train` starts two CPU ranks
    return run(["bash", "-euc", script], cwd=folder, env=env).stdout.split("END-OF-BLOCK\n")


def evaluations(folder):
    return [row for row in read_lines(folder / "metrics.jsonl") if "eval/loss" in row]


def test_a_draft_from_prompts_to_a_server(tmp_path):
    text = page("draft")
    (example,) = blocks(text, "json")
    write_lines(tmp_path / "prompts.jsonl", [json.loads(example.replace("17", str(n))) for n in range(12)])
    *commands, vllm, llama_cpp, _ = blocks(text)
    smaller = {
        "--limit 128": "--limit 10",
        "--max-new-tokens 64": "--max-new-tokens 12",
        "loss.decode_tokens=64": "loss.decode_tokens=12 loss.draft_vocab_size=64 loss.num_anchors=4",
    }
    _, _, decoded, exported = paste(commands, tmp_path, smaller)

    answers = read_lines(tmp_path / "answers.jsonl")
    assert [[turn["role"] for turn in each["messages"]] for each in answers] == [["user", "assistant"]] * 10
    folder = tmp_path / "outputs" / "draft"
    assert (run_json(folder)["status"], run_json(folder)["world_size"]) == ("finished", 2)
    first, *_, last = evaluations(folder)
    assert last["eval/loss"] < first["eval/loss"]
    assert last["eval/accepted_length"] >= 1
    assert "accepted_length" in (folder / "report.html").read_text()
    assert "the same as the target's own" in decoded
    assert "fc.weight" in load_file(tmp_path / "my-draft" / "model.safetensors")

    printed = re.sub(r" --revision \w+", "", exported.replace(f"{tmp_path}/", ""))
    served = [shlex.split(line) for line in printed.splitlines() if line.startswith(("  vllm ", "  llama-server "))]
    assert served == [shlex.split(block.replace("\\\n", "")) for block in (vllm, llama_cpp)]
    assert "SGLang does not support norm_before_residual; it needs loss.norm_before_residual=false" in printed


def test_lora_on_your_own_chats_with_a_search(tmp_path):
    text = page("lora")
    (example,) = blocks(text, "json")
    write_lines(tmp_path / "chats.jsonl", [json.loads(example.replace("you", f"you, {n}")) for n in range(80)])
    smaller = {"loss=sft": "loss=sft model=tiny", "search.trials=6": "search.trials=4"}
    shown, _, _, merged = paste(blocks(text), tmp_path, smaller)

    assert "[[The help desk of Acme." in shown
    search, folder = tmp_path / "outputs" / "search", tmp_path / "outputs" / "lora"
    trials = [search / str(number) for number in range(4)]
    assert {run_json(trial)["world_size"] for trial in trials} == {1}
    finished = [trial for trial in trials if run_json(trial)["status"] == "finished"]
    best = min(finished, key=lambda trial: evaluations(trial)[-1]["eval/loss"])
    values = json.loads((search / "jobs.json").read_text())["jobs"][int(best.name)]["values"]
    assert "optim.lr" in (search / "report.html").read_text()

    assert (run_json(folder)["status"], run_json(folder)["world_size"]) == ("finished", 2)
    rates = [row.get("train/lr", 0) for row in read_lines(folder / "metrics.jsonl")]
    assert max(rates) == pytest.approx(float(values["optim.lr"]))
    assert json.loads((folder / "export" / "adapter_config.json").read_text())["r"] == int(values["adapter.rank"])
    assert evaluations(folder)[-1]["step"] == 40
    assert evaluations(folder)[-1]["eval/loss"] < evaluations(best)[-1]["eval/loss"]
    assert "The help desk of Acme." in (folder / "report.html").read_text()

    weights = load_file(tmp_path / "my-model" / "model.safetensors")
    assert not any("lora" in name for name in weights)
    assert all(torch.isfinite(each).all() for each in weights.values())
    assert merged.strip().splitlines()[-1]


def test_finding_and_curing_a_slow_job(tmp_path):
    text = page("slow-job")
    slow_output, phases, cured_output, compared = paste(blocks(text), tmp_path, {})
    slow, cured = tmp_path / "outputs" / "slow", tmp_path / "outputs" / "cured"

    verdict = r"Straggler: rank 1 on \S+ computes slowly for the work it has"
    assert all(re.search(verdict, each) for each in (text, slow_output, (slow / "report.html").read_text()))
    reports = read_lines(slow / "diag" / "stragglers.jsonl")
    assert (1, "device") in {(each["rank"], each["cause"]) for report in reports for each in report["stragglers"]}
    assert re.search(r"Bottleneck .* held the others up: .*rank 1 \(device\)", slow_output)
    waits = [float(median) for median in re.findall(r"^wait +\S+ +(\S+)", phases, re.M)]
    assert waits[0] > waits[1]

    assert all(re.search(r"from step \d+ on, rank 1 is dealt \d+% of", each) for each in (text, cured_output))
    healthy, slowed = read_lines(cured / "diag" / "actions.jsonl")[0]["shares"]
    assert slowed < healthy
    assert re.search(r"Verdict: .*Quality|Quality.*Verdict: ", compared, re.S)  # which one depends on the load
    assert evaluations(cured)[-1]["eval/loss"] == pytest.approx(evaluations(slow)[-1]["eval/loss"], rel=1e-3)
