from contextlib import closing

import pytest
import torch
from transformers import GenerationConfig

from harness.data.text.load import load_text_data
from harness.data.text.records import Chat
from harness.errors import UserError
from harness.generation import cache, local
from harness.generation.chat import ChatFormat
from harness.models.tiny import tiny_tokenizer
from harness.regenerate.answers import AnswerFile
from harness.run.spec import load_config
from tests.support.families import family_model
from tests.support.launch import write_lines

QUESTIONS = ["Why?", "What is two and two?", "Name a colour, please, and then one more.", "Hm", "Is it far?", "Go on."]
TOKENIZER = tiny_tokenizer()
LETTERS = TOKENIZER.convert_tokens_to_ids(list("abcdefghijklmnopqrstuvwxyz"))
STOPS = LETTERS[:3]


@pytest.fixture
def prompts(tmp_path):
    return write_lines(tmp_path / "prompts.jsonl", [{"prompt": question} for question in QUESTIONS])


def letter_model(folder, family="llama", **changes):
    """It writes only letters, which survive being turned into text, and stops at three of them."""
    model = family_model(family, tie_word_embeddings=False, **changes).eval()
    with torch.no_grad():
        model.lm_head.weight[[token not in LETTERS for token in range(model.config.vocab_size)]] = 0
    model.generation_config = GenerationConfig(eos_token_id=STOPS)
    model.save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return model, f"model.name='{folder}'"


@torch.no_grad()
def own_answer(model, messages, limit):
    ids, answer = TOKENIZER.apply_chat_template(messages, add_generation_prompt=True)["input_ids"], []
    while len(answer) < limit:
        token = int(model(torch.tensor([ids + answer]), use_cache=False).logits[0, -1].argmax())
        if token in STOPS:
            return {"role": "assistant", "content": TOKENIZER.decode(answer)}
        answer.append(token)
    return {"role": "assistant", "content": TOKENIZER.decode(answer), "cut_off": True}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("mistral", {"sliding_window": 9}),
        ("gpt2", {}),
        ("lfm2", {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3}),
    ],
)
def test_every_turn_is_the_targets_own_greedy_answer(tmp_path, regenerate, monkeypatch, family, changes):
    model, name = letter_model(tmp_path / "model", family, **changes)
    monkeypatch.setattr(cache, "_PREFILL_TOKENS", 80)  # several passes for a batch
    turns = [QUESTIONS[number : number + 1 + number % 3] for number in range(6)]
    chats = [[(role, text) for text in asked for role in ("user", "assistant")] for asked in turns]
    records = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in chats]
    records = regenerate(name, write_lines(tmp_path / "in.jsonl", records), "--batch-size", 4, "--max-new-tokens", 9)

    for record, asked in zip(records, turns, strict=True):
        expected = []
        for question in asked:
            expected.append({"role": "user", "content": question})
            expected.append(own_answer(model, expected, 9))
        assert record["messages"] == expected
    assert len({len(turn["content"]) for record in records for turn in record["messages"][1::2]}) > 1


@pytest.mark.parametrize("use_template", [True, False])
def test_training_sees_the_same_prompt_and_no_false_ending(tmp_path, regenerate, prompts, output, use_template, capsys):
    _, name = letter_model(tmp_path / "model")
    layout = f"data.use_template={use_template}"
    records = regenerate(name, prompts, layout, "--max-new-tokens", 4)
    cut_off = ["cut_off" in record["messages"][1] for record in records]
    assert 0 < sum(cut_off) < len(records)
    assert f"(--max-new-tokens 4): {sum(cut_off)}." in capsys.readouterr().out

    data = load_config(["model=tiny", f"data.path='{output}'", "data.eval_fraction=0", layout]).data
    train = load_text_data(data, TOKENIZER, pairs=False).train
    trained = {
        tuple(document.ids[: document.targets.argmax()]): TOKENIZER.decode(document.ids[document.targets]).strip()
        for (document,) in (train[place].documents for place in range(len(train)))
    }
    for record, cut in zip(records, cut_off, strict=True):
        question, answer = record["messages"]
        prompt = ChatFormat(data, TOKENIZER).prompt(Chat([question]), "")
        assert trained[tuple(prompt)] == answer["content"] + ("" if cut else "<|im_end|>")


def test_template_arguments_reach_the_prompt():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{{ mood }}" + tokenizer.chat_template
    data = load_config(["model=tiny", "+data.template_args.mood=glad"]).data
    prompt = ChatFormat(data, tokenizer).prompt(Chat([{"role": "user", "content": "Hm"}]), "")
    assert tokenizer.decode(prompt) == "glad<|im_start|>user\nHm<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize("torn_at", [0, 5, 80, -1])
def test_a_killed_job_resumes_to_the_same_sampled_answers(regenerate, prompts, output, torn_at):
    whole = regenerate(prompts, "--temperature", 1)
    lines = output.read_bytes().splitlines(keepends=True)
    output.write_bytes(b"".join(lines[:2]) + lines[2][:torn_at])
    assert regenerate(prompts, "--temperature", 1, "--batch-size", 3) == whole
    assert output.read_bytes().startswith(b"".join(lines[:2]))


def test_the_seed_decides_sampled_answers(regenerate, prompts, output):
    first = regenerate(prompts, "--temperature", 1)
    output.unlink()
    assert regenerate(prompts, "--temperature", 1, "seed=1")[0]["messages"] != first[0]["messages"]


def test_the_limit_may_grow_and_a_whole_file_loads_no_model(regenerate, prompts, monkeypatch):
    assert len(regenerate(prompts, "--limit", 2)) == 2
    assert [record["messages"][0]["content"] for record in regenerate(prompts)] == QUESTIONS
    monkeypatch.delattr(local, "LocalGenerator")
    assert len(regenerate(prompts)) == len(QUESTIONS)


def test_other_settings_or_prompts_are_refused(tmp_path, regenerate, prompts, output):
    regenerate(prompts, "--limit", 2)
    before, other = output.read_bytes(), write_lines(tmp_path / "other.jsonl", [{"prompt": "Else"}])
    for arguments, words in (
        ([prompts, "--temperature", 0.5], "--temperature 0.0, not 0.5"),
        ([prompts, "+data.template_args.a=1"], "data.template_args"),
        ([other], "line 1 is not the prompt"),
        ([f"data.path='{output}'"], "among the files"),
    ):
        with pytest.raises(UserError, match=words):
            regenerate(*arguments)
    assert output.read_bytes() == before


@pytest.mark.parametrize("content", ["my notes", '{"messages": []}', '{"messages": []}\n'])
def test_a_file_of_the_users_is_left_alone(regenerate, prompts, output, content):
    output.write_text(content)
    with pytest.raises(UserError, match="line 1 was not written by this command"):
        regenerate(prompts)
    assert output.read_text() == content


def test_two_jobs_cannot_share_a_file(regenerate, prompts, output):
    with closing(AnswerFile(output, {})), pytest.raises(UserError, match="Another job"):
        regenerate(prompts)


def test_prompts_that_fill_the_length_are_counted(regenerate, prompts, capsys):
    assert len(regenerate(prompts, "data.max_length=45")) == len(QUESTIONS) - 1
    assert "Prompts skipped for filling 45 tokens" in capsys.readouterr().out


def test_parts_divide_the_prompts(regenerate, prompts, output):
    def answered(part):
        output.unlink(missing_ok=True)
        return [record["regenerated"]["index"] for record in regenerate(prompts, "--limit", 5, "--part", part)]

    assert (answered("1/2"), answered("2/2")) == ([0, 2, 4], [1, 3])
