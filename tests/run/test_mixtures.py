"""A mixture with evaluation sets and a taught template, on several layouts. A sweep over losses shares each launch."""

import json
import shutil
from collections import Counter

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.families import save_family
from tests.support.launch import TRAIN, read_lines, run_json, run_ranks, write_lines

pytestmark = pytest.mark.slow

LOSSES = ("sft", "dpo", "dspark")
TEMPLATE = (
    "{{ strftime_now('%Y') }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ stop }}{% endfor %}"
    "{{ 'a:' if add_generation_prompt }}"
)
DATA = [
    *("data.mix.big.path=big.jsonl", "data.mix.big.weight=0.5", "data.mix.small.path=small.jsonl"),
    *("data.mix.small.weight=2", "data.eval_sets.other=other.jsonl", "data.eval_fraction=0.2"),
    *("model.chat_template=chat.jinja", "loader.batch_size=5", "wandb.mode=disabled"),
]
SWEEP = ["-m", f"loss={','.join(LOSSES)}", *DATA, "+data.template_args.stop='<|im_end|>'", "train.epochs=2"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtures")
    for name, count in (("big", 20), ("small", 5), ("other", 3)):
        records = [{"prompt": f"{name} {n}?", "chosen": "Yes." * (1 + n % 3), "rejected": "No."} for n in range(count)]
        write_lines(folder / f"{name}.jsonl", records)
    (folder / "chat.jinja").write_text(TEMPLATE)
    save_family(folder / "model", "qwen3", vocab_size=260, head_dim=8, tie_word_embeddings=False)
    for ranks, more in ((1, []), (3, ["parallel=fsdp"])):
        run_ranks(
            ranks,
            TRAIN,
            *SWEEP,
            *more,
            "model.name=model",
            "checkpoint.every=4",
            f"hydra.sweep.dir=on{ranks}",
            cwd=folder,
        )
    return folder


def results(job):
    rows = read_lines(job / "metrics.jsonl")
    return [
        {key: value for key, value in row.items() if key.startswith(("train", "eval")) and "accuracy" not in key}
        for row in rows
    ]


@pytest.mark.parametrize("job", "012", ids=LOSSES)
def test_any_layout_takes_the_same_steps_with_the_same_losses(folder, job):
    one, three = folder / "on1" / job, folder / "on3" / job
    assert read_lines(one / "diag/indices.jsonl") == read_lines(three / "diag/indices.jsonl")
    assert {"eval/loss", "eval/other/loss"} <= results(one)[0].keys()
    assert {"train/big/loss", "train/small/loss"} <= results(one)[1].keys()
    for ours, theirs in zip(results(three), results(one), strict=True):
        wanted = {key: value for key, value in theirs.items() if key.endswith(("loss", "examples", "grad_norm"))}
        assert {key: ours[key] for key in wanted} == pytest.approx(wanted, rel=1e-3)


def test_an_epoch_holds_half_of_one_source_and_the_other_twice(folder):
    rows = read_lines(folder / "on3/0/diag/indices.jsonl")
    epochs = [
        Counter(index % 25 for row in rows if row["epoch"] == epoch for index in row["indices"]) for epoch in (0, 1)
    ]
    for seen in epochs:
        assert [count for index, count in sorted(seen.items())] == [1] * 8 + [2] * 4
    assert len(epochs[0] + epochs[1]) == 16 + 4


def test_the_loss_is_the_mean_of_the_sources_losses_by_their_examples(folder):
    steps = read_lines(folder / "on3/1/diag/indices.jsonl")
    for row, step in zip(results(folder / "on3/1")[1:], steps, strict=True):
        losses = [row["train/big/loss" if index % 25 < 20 else "train/small/loss"] for index in step["indices"]]
        assert row["train/loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-5)
    assert row["train/loss"] != pytest.approx(results(folder / "on3/1")[1]["train/loss"], rel=1e-5)


def test_a_resume_in_the_second_epoch_is_exact(folder):
    shutil.copytree(folder / "on1", folder / "again")
    for job in (folder / "again").glob("[0-9]"):
        shutil.rmtree(job / "checkpoints/step-000008")
        shutil.rmtree(job / "export")
        (job / "run.json").write_text(json.dumps(run_json(job) | {"status": "running"}))
    run_ranks(1, TRAIN, *SWEEP, "model.name=model", "checkpoint.every=4", "hydra.sweep.dir=again", cwd=folder)
    for job in "012":
        assert run_json(folder / "again" / job)["resumes"][0]["step"] == 4
        assert results(folder / "again" / job) == results(folder / "on1" / job)


def test_the_report_has_each_sources_share(folder):
    page = (folder / "on1/0/report.html").read_text()
    assert all(text in page for text in ("small", "50.0%", "other/loss", "by source"))


def test_a_resume_keeps_the_date_and_refuses_other_weights(folder):
    start = ["loss=sft", *DATA, "model.name=model", "train.steps=2", "train.stop_after=1", "hydra.run.dir=dated"]
    (folder / "old").mkdir()
    (folder / "old/then.py").write_text(
        "import runpy, harness.run.state\n"
        "class Then(harness.run.state.datetime):\n"
        "    def date(self):\n"
        "        return super().date().replace(2001, 2, 3)\n"
        "harness.run.state.datetime = Then\n"
        f"runpy.run_path({TRAIN!r}, run_name='__main__')\n"
    )
    run_ranks(1, "old/then.py", *start, cwd=folder)
    refused = run_ranks(1, TRAIN, "resume=dated", "data.mix.big.weight=1", cwd=folder, check=False)
    assert refused.returncode
    assert "data.mix.big.weight" in refused.stderr
    run_ranks(1, TRAIN, "resume=../dated", cwd=folder / "old")
    record = run_json(folder / "dated")
    assert (record["status"], record["data"]["template_date"]) == ("finished", "2001-02-03")
    assert "data" not in record["resumes"][0]


def test_a_new_stop_token_is_learnt_under_fsdp_too_and_the_export_stops_there(folder):
    taught = ["model.name=model", "model.added_tokens=['<stop>']", "+data.template_args.stop='<stop>'"]
    options = ["train.steps=30", "optim.lr=1e-2", "parallel=ddp,fsdp", "hydra.sweep.dir=taught"]
    run_ranks(2, TRAIN, "-m", "loss=sft", *DATA, *taught, *options, cwd=folder)
    ddp, fsdp = (folder / "taught" / job for job in "01")
    for ours, theirs in zip(results(fsdp)[:3], results(ddp), strict=False):
        assert ours == pytest.approx(theirs, rel=1e-4)

    tokenizer, model = (
        AutoTokenizer.from_pretrained(fsdp / "export"),
        AutoModelForCausalLM.from_pretrained(fsdp / "export"),
    )
    assert model.lm_head.weight.shape[0] == len(tokenizer) == 261
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "big 3?"}], add_generation_prompt=True, return_tensors="pt"
    )
    assert tokenizer.decode(prompt.input_ids[0]).endswith("u:big 3?<stop>a:")
    answer = tokenizer.decode(model.generate(**prompt, max_new_tokens=40)[0, prompt.input_ids.shape[1] :])
    assert answer.replace("Yes.", "") == "<stop>"
