import pytest
import torch

from harness.errors import UserError
from harness.models.source import ModelSource
from harness.models.tiny import tiny_tokenizer
from harness.models.vocabulary import with_defaults
from harness.run.spec import load_config
from tests.support.families import save_family

TEMPLATE = "\n{% for m in messages %}{{ m.content }}<|end|>{% endfor %}{{ mood }}"
CHAT = [{"role": "user", "content": "Q"}]


def source_of(*overrides):
    return ModelSource(load_config(["loss=sft", "model=tiny", *overrides]).model)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("rows", [260, 264], ids=["grown", "has spare rows"])
def test_a_new_token_starts_as_the_mean_of_its_pieces(tmp_path, tied, rows):
    model = save_family(tmp_path, "llama", tie_word_embeddings=tied, vocab_size=rows)
    before, source = source_of(model).causal_lm(torch.float32), source_of(model, "model.added_tokens=['<ab>']")
    after, pieces = source.causal_lm(torch.float32), tiny_tokenizer().encode("<ab>")
    assert source.tokenizer.encode("<ab>") == [260]
    assert after.config.vocab_size == source.config.vocab_size == max(rows, 261)
    assert (after.lm_head.weight is after.get_input_embeddings().weight) == tied
    for old, new in ((before.lm_head, after.lm_head), (before.get_input_embeddings(), after.get_input_embeddings())):
        assert torch.equal(new.weight[:260], old.weight[:260])
        assert torch.allclose(new.weight[260], old.weight[pieces].mean(0))


def test_a_template_from_a_model_brings_the_tokens_that_it_writes(tmp_path):
    other = tiny_tokenizer()
    other.add_tokens(["<|unused|>", "<|end|>"])
    other.chat_template = TEMPLATE
    other.save_pretrained(tmp_path)
    borrowed, replaced = source_of(f"model.chat_template='{tmp_path}'"), source_of(f"model.tokenizer='{tmp_path}'")
    assert (len(borrowed.tokenizer), len(replaced.tokenizer)) == (261, 262)
    assert borrowed.tokenizer.chat_template == replaced.tokenizer.chat_template == TEMPLATE
    with pytest.raises(UserError, match=r"model.chat_template would give .* '<\|end\|>'"):
        borrowed.require_own_vocabulary()


@pytest.mark.parametrize(
    "saved", [lambda text: text.encode("utf-8-sig"), lambda text: text.replace("\n", "\r\n").encode("utf-16")]
)
def test_a_template_file_is_read_as_people_save_it(tmp_path, saved):
    (tmp_path / "t.jinja").write_bytes(saved(TEMPLATE))
    assert (
        source_of(f"model.chat_template='{tmp_path}/t.jinja'").tokenizer.apply_chat_template(CHAT, tokenize=False)
        == "\nQ<|end|>"
    )


@pytest.mark.parametrize(("text", "message"), [("messages\n{% for %}", "line 2"), ("Hello", "does not use `messages`")])
def test_a_bad_template_file_is_named(tmp_path, text, message):
    (tmp_path / "t.jinja").write_text(text)
    with pytest.raises(UserError, match=rf"t\.jinja.*{message}"):
        _ = source_of(f"model.chat_template='{tmp_path}/t.jinja'").tokenizer


def test_an_exported_template_takes_the_trained_arguments_unless_a_request_sets_them():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = TEMPLATE
    exported = with_defaults(tokenizer, {"mood": "it's calm"})
    assert exported.apply_chat_template(CHAT, tokenize=False) == "\nQ<|end|>it's calm"
    assert exported.apply_chat_template(CHAT, tokenize=False, mood="!") == "\nQ<|end|>!"
