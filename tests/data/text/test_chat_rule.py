"""The one rule for chats, as a property of generated conversations.

Each text in a conversation is a distinct word, and the expected values come from transformers' own rendering.
"""

import json
import random
import re
from collections import Counter
from contextlib import suppress
from datetime import date
from itertools import count, pairwise, product
from pathlib import Path

import numpy as np
import pytest
from jinja2 import TemplateError

from harness.data.text.encode import Encoder, RecordChunk, RecordRefused
from harness.data.text.records import Chat, Record
from harness.generation.chat import ChatFormat
from harness.models.tiny import tiny_tokenizer
from tests.support.peers import installed_peers

CONVERSATIONS = 24
WORD = re.compile(r"[A-Z][a-z]+\d+q")
TAG = re.compile(
    r"<[|\uff5c][^<>\s'\"]+>|<[a-z_/]+\|>|\[/?[A-Z_]+\]"
    r"|</?(?:think|start_of_turn|end_of_turn|end_of_utterance|assistant)>"
)
OWN = sorted([*Path(__file__).parent.glob("templates/*.jinja"), *Path(__file__).parents[1].glob("cases/*/*.jinja")])
# The tokens at which each family's generation stops.
STOPS = {
    r"cohere": {"<|END_OF_TURN_TOKEN|>"},
    r"deepseek|closes-only": {"<｜end▁of▁sentence｜>"},  # noqa: RUF001
    r"gemma3?(_training)?$": {"<end_of_turn>"},
    r"gemma4|diffusion_gemma": {"<turn|>", "<|tool_response>"},
    r"glm": {"<|user|>", "<|observation|>"},
    r"gptoss": {"<|return|>", "<|call|>"},
    r"idefics|smolvlm": {"<end_of_utterance>"},
    r"llama3": {"<|eot_id|>", "<|eom_id|>"},
    r"mistral": {"</s>"},
    r"phi3|phi4_mini": {"<|end|>"},
    r"qwen|smollm|lfm|nemotron|phi4(_training)?$": {"<|im_end|>"},
}


def conversation(seed):
    rng, numbers = random.Random(seed), count()
    reasoning, has_tools = rng.choice([None, "reasoning_content", "inline"]), rng.random() < 0.4

    def word(kind):
        return f"{kind}{next(numbers)}q"

    def reply(content, **more):
        message = {"role": "assistant", "content": content, **more}
        if reasoning == "inline" and rng.random() < 0.8:
            message["content"] = f"<think>\n{word('Thought')}\n</think>\n\n{content}"
        elif reasoning == "reasoning_content" and rng.random() < 0.8:
            message[reasoning] = word("Thought")
        return message

    messages = [{"role": "system", "content": word("System")}] if rng.random() < 0.5 else []
    for _ in range(rng.randint(1, 3)):
        messages.append({"role": "user", "content": word("User")})
        if has_tools and rng.random() < 0.7:
            names = [f"call{next(numbers):05}" for _ in range(rng.choice([1, 1, 2]))]
            function = [{"name": "tide", "arguments": {"port": word("Argument")}} for _ in names]
            calls = [
                {"id": name, "type": "function", "function": each} for name, each in zip(names, function, strict=True)
            ]
            messages.append(reply(rng.choice(["", word("Beside")]), tool_calls=calls))
            messages += [{"role": "tool", "tool_call_id": name, "content": word("Result")} for name in names]
        messages.append(reply(word("Answer")))
    for message in messages[:-1]:
        if message["role"] == "assistant" and rng.random() < 0.15:
            message["weight"] = 0
    parameters = {"type": "object", "properties": {"port": {"type": "string", "description": "d"}}}
    tools = [
        {"type": "function", "function": {"name": "tide", "description": word("Definition"), "parameters": parameters}}
    ]
    return Chat(messages, tools if has_tools else None)


def tokenizer_with(template):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer.add_tokens(sorted(set(TAG.findall(template))))
    tokenizer.chat_template = template
    return tokenizer


def served(tokenizer, messages, tools, *, prompt):
    """What a server renders, for each form in which one may hand the messages to the template."""
    has_calls = any("tool_calls" in message for message in messages)
    for parts, as_text, as_null in product([False, True], *[{False, has_calls}] * 2):
        given = json.loads(json.dumps(messages))
        for message in given:
            for call in message.get("tool_calls", []) if as_text else []:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
            if as_null and not message["content"]:
                message["content"] = None
            elif parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
        with suppress(TemplateError, TypeError):
            text = tokenizer.apply_chat_template(given, tools=tools, add_generation_prompt=prompt, tokenize=False)
            if "'type': 'text'" not in text:
                yield text


def words(value):
    return WORD.findall(json.dumps(value).replace("\\n", " "))


def trained_turns(shard, tokenizer):
    """Each as its context, its target, and the target's last token."""
    ids, targets = shard.arrays["ids"], shard.arrays["targets"]
    for first, last in pairwise([0, *shard.arrays["ends"]]):
        edges = first + np.flatnonzero(np.diff(targets[first:last], prepend=False, append=False))
        for start, end in edges.reshape(-1, 2):
            yield tuple(tokenizer.decode(part) for part in (ids[first:start], ids[start:end], ids[end - 1 : end]))


def check_conversation(name, chat, tokenizer, encoder, chat_format, *, split):
    shard = encoder(RecordChunk(0, [Record(1, {"messages": chat.messages, "tools": chat.tools}, 1)], 0))
    stats, turns = shard.stats, list(trained_turns(shard, tokenizer))
    wanted = [at for at, each in enumerate(chat.messages) if each["role"] == "assistant" and each.get("weight", 1)]
    assert len(turns) + stats.untrained.total() == len(wanted), "each reply is trained or counted"
    assert not (split and stats.untrained["rewritten"])

    stops = next((tokens for family, tokens in STOPS.items() if re.match(family, name)), None)
    for context, target, last in turns:
        at = next(
            (at for at in wanted if context in served(tokenizer, chat.messages[:at], chat.tools, prompt=True)), None
        )
        assert at is not None, f"no server shows {context!r}"
        wanted.remove(at)
        reply, found = chat.messages[at], WORD.findall(target)
        assert tokenizer.decode(chat_format.prompt(Chat(chat.messages[:at], chat.tools), "")) == context
        assert set(found) <= set(words(reply)), f"{target!r} has another message's text"
        assert len(found) == len(set(found)), f"{target!r} has a text twice"
        assert set(found) == set(words(reply)) or stats.left_out, f"{target!r} lacks a text, in silence"
        opened = context.rstrip().endswith("<think>") + target.count("<think>")
        assert opened == target.count("</think>") <= 1 or "<think>" not in tokenizer.chat_template, target

        if "Thought" not in str(reply) and not context.rstrip().endswith("<think>"):
            whole = served(tokenizer, chat.messages[: at + 1], chat.tools, prompt=False)
            exact = [text for text in whole if text.startswith(context)]
            assert not exact or any(text.startswith(context + target.removesuffix(last)) for text in exact), target
        if stops and last not in stops:
            whole = list(served(tokenizer, chat.messages[: at + 1], chat.tools, prompt=False))
            assert any(text.endswith(last) for text in whole), f"{target!r} lacks the stop token that follows it"
            assert "" in stats.stops, f"{target!r} has no stop token, in silence"
            assert last not in stats.stops, f"the export would stop at {last}"
        elif stops:
            assert not any(stop in target.removesuffix(last) for stop in stops), f"{target!r} stops early"
        else:
            assert last in stats.stops or "" in stats.stops, target

    if not (stats.left_out or stats.untrained):
        read = [each for each in chat.messages if each["role"] != "assistant"]
        assert set(words([read, chat.tools])) <= set(WORD.findall(tokenizer.decode(shard.arrays["ids"])))
    return "warned" if stats.left_out or stats.untrained.keys() - {"rewritten"} or "" in stats.stops else "trained"


def check_template(path, configure, conversations):
    """Returns how many conversations were trained, drew a warning, or were refused."""
    tokenizer, outcomes = tokenizer_with(path.read_text()), Counter()
    configs = [
        configure(rewritten_turns=choice, max_length=100_000, template_date=date.today().isoformat())
        for choice in ("skip", "split")
    ]
    encoders, chat_format = (
        [Encoder(each, tokenizer, pairs=False) for each in configs],
        ChatFormat(configs[0], tokenizer),
    )
    for seed in range(conversations):
        chat, split = conversation(seed), seed % 2
        try:
            outcomes[check_conversation(path.stem, chat, tokenizer, encoders[split], chat_format, split=split)] += 1
        except RecordRefused:
            ends = [at + 1 for at, message in enumerate(chat.messages) if message["role"] == "assistant"]
            rendered = [any(served(tokenizer, chat.messages[:end], chat.tools, prompt=False)) for end in ends]
            assert not all(rendered), f"conversation {seed} was refused, though the template takes it"
            outcomes["refused"] += 1
        except AssertionError as error:
            raise AssertionError(f"conversation {seed}: {error}") from error
    return outcomes


@pytest.mark.parametrize("path", OWN, ids=lambda path: path.parent.name if path.stem == "template" else path.stem)
def test_the_rule_holds_for_each_shape_of_template(path, configure):
    assert not check_template(path, configure, CONVERSATIONS)["refused"]


@pytest.mark.slow
def test_the_rule_holds_for_every_template_of_trl(configure):
    paths = sorted((installed_peers() / "trl" / "chat_templates").glob("*.jinja"))
    assert len(paths) > 90
    failures, counts = {}, Counter()
    for path in paths:
        try:
            outcomes = check_template(path, configure, CONVERSATIONS)
        except AssertionError as error:
            failures[path.stem] = str(error)[:600]
        else:
            counts[
                "refused" if outcomes.keys() == {"refused"} else "partly refused" if outcomes["refused"] else "pass"
            ] += 1
    print(f"{len(paths)} templates: {dict(counts)}, {len(failures)} fail")
    assert not failures, "\n".join(f"{name}: {error}" for name, error in failures.items())
