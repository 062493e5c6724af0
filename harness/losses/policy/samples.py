"""The model's greedy answers to a few fixed prompts, at each evaluation."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from harness.data.config import TextConfig
from harness.data.text.records import Chat
from harness.distributed.tensors import autocast
from harness.engine.observer import Findings
from harness.errors import UserError
from harness.generation.batch import generate
from harness.generation.chat import ChatFormat
from harness.generation.probe import CachePlan, plan_generation
from harness.generation.prompts import prompt_length
from harness.generation.sampling import most_likely
from harness.losses.config import BuildContext
from harness.models.language_model import LanguageModel
from harness.models.structure import max_positions
from harness.trace import progress

log = logging.getLogger(__name__)

_TASK, _KEY = "Writing samples", "loss.sample_prompts"
_SHOWN_PROMPT_CHARACTERS = 1000  # from its end, since a system message is often long and always the same
_SEARCHED_EXAMPLES = 256  # for distinct prompts
_CUT = "\N{HORIZONTAL ELLIPSIS}"


class SamplePrompt(NamedTuple):
    ids: list[int]
    reference: list[int] | None = None  # the data's own answer


class SampleWriter:
    """All ranks make the same passes and take rank 0's tokens, since the model may be sharded."""

    def __init__(
        self, model: LanguageModel, context: BuildContext, count: int, texts: Sequence[str] | None, max_tokens: int
    ) -> None:
        """`texts` are the user's own prompts, which replace `count` held-out ones."""
        self._model, self._world, self._dtype = model, context.world, context.dtype
        self._tokenizer = context.source.tokenizer
        self._stops = context.stop_tokens(model.model)
        self._prompts = list(_own_prompts(context, texts) if texts else itertools.islice(_held_out(context), count))
        positions = max_positions(model.config)
        self._limits = [min(max_tokens, positions - len(ids)) if positions else max_tokens for ids, _ in self._prompts]
        if min(self._limits, default=1) < 1:
            raise UserError(f"A prompt of {_KEY} fills the model's {positions:,} positions. Shorten it.")

    def write(self, step: int) -> Findings:
        """Every rank must call it."""
        # A compiled layer would compile again for every length.
        with torch.compiler.set_stance("force_eager"), autocast(self._world.device, self._dtype):
            if not self._prompts or self._plan is None:
                return Findings()
            answers = self._answers(self._plan)
        rows = []
        for (ids, reference), answer, limit in zip(self._prompts, answers, self._limits, strict=True):
            prompt = self._text(ids)
            shown = _CUT * (len(prompt) > _SHOWN_PROMPT_CHARACTERS) + prompt[-_SHOWN_PROMPT_CHARACTERS:]
            rows.append({"step": step, "prompt": shown, "answer": answer})
            if reference is not None:
                own = list(itertools.takewhile(lambda token: token not in self._stops, reference))
                rows[-1]["reference"] = self._text(own[:limit], cut_off=len(own) > limit)
        return Findings(tables={"samples": rows})

    @cached_property
    def _plan(self) -> CachePlan | None:
        try:
            return plan_generation(self._model, "Training goes on without samples.", self._world)
        except UserError as refusal:
            if self._world.is_main:
                log.warning("%s", refusal)
            return None

    def _answers(self, plan: CachePlan) -> list[str]:
        done, total = 0, sum(self._limits) + 1  # so that the task ends only below

        def choose(logits: Tensor, active: list[int], _step: int) -> list[int]:
            nonlocal done
            progress(_TASK, done := done + len(active), total)
            return self._world.broadcast(most_likely(logits).tolist())

        prompts = [prompt.ids for prompt in self._prompts]
        answers = sorted(generate(self._model, plan, prompts, self._limits, self._stops, choose))
        progress(_TASK, total, total)
        return [self._text(answer.tokens, cut_off=answer.cut_off) for answer in answers]

    def _text(self, ids: list[int], *, cut_off: bool = False) -> str:
        return self._tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False) + _CUT * cut_off


def _held_out(context: BuildContext) -> Iterator[SamplePrompt]:
    """In the order of the data. A pair's reference is its chosen answer."""
    dataset, seen = context.splits.all_held_out, set[bytes]()
    for position in range(len(dataset)):
        document = dataset[position].documents[0]
        start = prompt_length(document)
        if start and (key := document.ids[:start].tobytes()) not in seen:
            seen.add(key)
            length = int(document.targets[start:].cumprod().sum())
            yield SamplePrompt(document.ids[:start].tolist(), document.ids[start : start + length].tolist())
        elif position >= _SEARCHED_EXAMPLES:
            return


def _own_prompts(context: BuildContext, texts: Sequence[str]) -> Iterator[SamplePrompt]:
    """Each is a user's message or, if the run trains on no chats, the start of a text."""
    assert context.data is not None
    chat_format = ChatFormat(context.data.as_kind(TextConfig), context.source.tokenizer)
    has_chats = any(map(context.splits.summary.get, ("stop_tokens", "chats_without_template")))
    for text in texts:
        chat = Chat([{"role": "user", "content": text}])
        yield SamplePrompt(chat_format.prompt(chat, _KEY) if has_chats else chat_format.opening(text, _KEY))
