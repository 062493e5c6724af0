"""Samples are the model's own greedy answers, on any layout, and change nothing else."""

import logging

import pytest
import torch

from harness.config.check import check
from harness.distributed.world import World
from harness.errors import UserError
from harness.models.tiny import tiny_tokenizer
from harness.run.build import build_trainer, prepare_data
from harness.run.config import Config
from tests.support.families import save_family
from tests.support.launch import write_lines
from tests.support.scenarios import settings_of, train, train_all

TOKENIZER = tiny_tokenizer()
SHORT = ("loss=sft", "train.steps=2", "eval.every=1", "data.eval_max_examples=3", "optim.lr=1e-2", "optim.warmup=0")
QUESTIONS = {"Why?": "Because.", "What is two and two?": "Four, and never any more than that."}


def trainer_of(*overrides):
    config = check(Config, settings_of("loss.sample_tokens=10", *overrides))
    return build_trainer(config, prepare_data(config, World()))


def data_of(folder, records):
    path = write_lines(folder / "data.jsonl", records)
    return path, path.replace("path", "eval_path", 1)


def chat(question, answer):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def rendered(question):
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"


def own_answer(trainer, prompt):
    ids = torch.tensor([TOKENIZER(prompt).input_ids])
    answer = trainer.loss.model.model.generate(ids, max_new_tokens=10, do_sample=False)[0, ids.shape[1] :]
    text = TOKENIZER.backend_tokenizer.decode(answer.tolist(), skip_special_tokens=False)
    return text.removesuffix("<|im_end|>") if text.endswith("<|im_end|>") else f"{text}…"


def test_held_out_prompts_are_answered_until_the_trained_stop(tmp_path):
    chats = [chat(*pair) for pair in QUESTIONS.items()]
    data = data_of(tmp_path, [chats[0], *chats])
    trainer = trainer_of("loss=sft", *data, "train.steps=40", "optim.lr=1e-2", "loader.batch_size=3")
    before = trainer.evaluate(0).tables["samples"]
    assert [row["answer"] for row in before] == [own_answer(trainer, rendered(question)) for question in QUESTIONS]
    trainer.fit([])
    assert trainer.evaluate(40).tables["samples"] == [
        {"step": 40, "prompt": rendered(question), "answer": answer, "reference": answer}
        for question, answer in zip(QUESTIONS, ["Because.", "Four, and …"], strict=True)
    ]


def test_dpo_shows_the_chosen_answer(tmp_path):
    pair = {"prompt": chat("Why?", "")["messages"][:1], "chosen": "So.", "rejected": "No."}
    trainer = trainer_of("loss=dpo", *data_of(tmp_path, [pair, pair]))
    assert [row["reference"] for row in trainer.evaluate(0).tables["samples"]] == ["So."]


@pytest.mark.parametrize(("record", "prompt"), [(chat("Q", "A"), rendered("Hm, so")), ({"text": "abcdefg"}, "Hm, so")])
def test_a_users_prompt_takes_the_form_of_the_data(tmp_path, record, prompt):
    trainer = trainer_of("loss=sft", *data_of(tmp_path, [record] * 4), "loss.sample_prompts=['Hm, so']")
    expected = {"step": 0, "prompt": prompt, "answer": own_answer(trainer, prompt)}
    assert trainer.evaluate(0).tables["samples"] == [expected]


def test_held_out_plain_text_is_continued(tmp_path):
    (row,) = trainer_of("loss=sft", *data_of(tmp_path, [{"text": "abcdefg"}] * 4)).evaluate(0).tables["samples"]
    assert (row["prompt"], row["reference"]) == ("abcd", "efg")


def test_a_prompt_that_fills_the_model_is_refused(tmp_path):
    model = save_family(tmp_path, "gpt2", max_position_embeddings=40)
    with pytest.raises(UserError, match=r"loss\.sample_prompts fills the model's 40 positions"):
        trainer_of("loss=sft", model, *data_of(tmp_path, [chat("Q", "A")] * 4), f"loss.sample_prompts=[{'a' * 40}]")


def test_a_model_that_cannot_be_decoded_trains_with_one_warning(caplog):
    trainer = trainer_of(*SHORT)
    trainer.loss.model.model.model.norm.register_forward_hook(lambda _norm, _inputs, output: output * output.shape[1])
    trainer.fit([])
    assert trainer.done == 2
    (warning,) = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert "tiny cannot be decoded" in warning


def samples_of(history):
    return [tables["eval/samples"] for tables in history.tables]


def assert_only_adds_samples(layouts, ranks, folder, *shared):
    """Each layout trains as it does without samples, and writes those of one rank."""
    on, off = ("loss.sample_tokens=6", *SHORT, *shared), (*SHORT, *shared)
    scenarios = {
        f"{name} {layout}": settings_of(*base, *layout.split())
        for layout in layouts
        for name, base in (("on", on), ("off", off))
    }
    runs, alone = train_all(scenarios, ranks, folder), train(settings_of(*on))
    assert len({str([row["answer"] for row in rows]) for rows in samples_of(alone)}) > 1
    for layout in layouts:
        sampled, plain = runs[f"on {layout}"], runs[f"off {layout}"]
        assert torch.equal(torch.stack(sampled.weights), torch.stack(plain.weights)), layout
        assert not any("eval/samples" in tables for tables in plain.tables)
        compared = 1 if "train.precision=bf16" in shared else 3  # layouts round their updates differently
        assert samples_of(sampled)[:compared] == samples_of(alone)[:compared], layout


def test_a_sharded_model_writes_the_same_samples_and_trains_as_without(tmp_path):
    assert_only_adds_samples(["parallel=fsdp loss.activation_checkpointing=true"], 2, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "setting"),
    [
        ("llama", "train.precision=bf16"),
        ("qwen3_5_moe", "loss.activation_checkpointing=true"),
        ("minimax", "collator=padded"),
        ("gemma2", "adapter=lora"),
    ],
)
def test_other_models_and_precisions(tmp_path, family, setting):
    assert_only_adds_samples(["parallel=ddp", "parallel=fsdp"], 2, tmp_path, save_family(tmp_path, family), setting)


@pytest.mark.slow
def test_hsdp(tmp_path):
    assert_only_adds_samples(["parallel=hsdp parallel.shard_size=2"], 4, tmp_path)


@pytest.mark.slow
def test_samples_compile_nothing():
    trainer = trainer_of(*SHORT, "train.compile=true")
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    with torch.no_grad():
        assert trainer.loss.evaluate(trainer.step_at(0)).tables["samples"]
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs
