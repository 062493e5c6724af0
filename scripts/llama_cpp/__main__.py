"""Checks that llama.cpp proposes the same tokens as we do, for random drafts. Exits with 1 if it does not.

A grammar makes its target write a text in which each of our rounds has a chosen number of proposals accepted. The
server counts as many only if it proposes the same tokens, also after a rejection. Taps that are off by one must fail.
"""

import argparse
import itertools
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from harness.losses.draft.architecture import Architecture
from harness.losses.draft.decoding.proposer import ContextRows, Proposer
from harness.losses.draft.export import export_draft
from harness.losses.draft.files import meta_draft, save_draft
from harness.losses.draft.model import Draft
from harness.losses.draft.proposal import TargetWeights
from harness.losses.draft.server_commands import commands
from harness.losses.draft.servers import LLAMA_CPP
from harness.models.config import ModelConfig
from harness.models.source import ModelSource
from harness.run.spec import load_config
from scripts.llama_cpp.server import convert, serving

PROMPT = "The lighthouse keeper counted the ships that passed in the night, and wrote each of their names in a book."
ACCEPTED = (7, 2, 7, 0, 7)  # in each round


@dataclass(frozen=True)
class Case:
    layout: str
    overrides: str
    taps_off_by: int = 0


CASES = {
    "dspark": Case("sglang", "loss=dspark"),
    "dflash": Case("sglang", "loss=dflash loss.block_size=8"),
    "eagle3": Case("sglang", "loss=eagle3"),
    "dflash2": Case("sglang", "loss=dflash2"),
    "dspark-vocabulary": Case("speculators", "loss=dspark loss.draft_vocab_size=4096"),
    "dflash-vocabulary": Case("llama.cpp", "loss=dflash loss.block_size=8 loss.draft_vocab_size=4096"),
    "eagle3-vocabulary": Case(
        "llama.cpp", "loss=eagle3 loss.draft_vocab_size=4096 loss.norm_before_residual=true loss.norm_before_fc=true"
    ),
    "dspark-window": Case("sglang", "loss=dspark loss.sliding_window=12"),
    "dspark-mixed-window": Case(
        "llama.cpp",
        "loss=dspark loss.num_layers=2 loss.sliding_window=12 loss.sliding_layers=[0] loss.causal_blocks=false "
        "loss.draft_vocab_size=4096",
    ),
    "dspark-control": Case("sglang", "loss=dspark", taps_off_by=1),
    "eagle3-control": Case("sglang", "loss=eagle3", taps_off_by=1),
}


@torch.no_grad()
def random_draft(shape: Architecture, seed: int) -> Draft:
    """A new draft's heads and attention add next to nothing, so noise makes every weight show in the proposals."""
    torch.manual_seed(seed)
    draft = type(meta_draft(shape))(shape)
    draft.initialise()
    for name, weight in draft.named_parameters():
        weight.add_(0.05 * torch.randn_like(weight))
        if "q_norm" in name:  # sharper attention, so that positions and masks matter
            weight.mul_(3)
    if shape.draft_vocab_size:
        draft.set_vocabulary(torch.randperm(shape.vocab_size)[: shape.draft_vocab_size].sort().values)
    return draft.eval()


class Check:
    def __init__(self, build: Path, target: str, folder: Path) -> None:
        self._build, self._folder = build, folder
        self._source = ModelSource(ModelConfig(target, None, False))
        self._model = self._source.causal_lm(torch.float32)
        *self._prompt, self._anchor = self._source.tokenizer(PROMPT).input_ids

    def accepted(self, case: Case) -> int:
        """By the server, of the `ACCEPTED` that our draft would have."""
        shape = load_config(case.overrides.split()).loss.architecture(self._source)
        for seed in itertools.count():  # a grammar cannot force a token that is only part of a character
            answer = self._answer(draft := random_draft(shape, seed))
            if "\N{REPLACEMENT CHARACTER}" not in self._source.tokenizer.decode(answer):
                break
        served = replace(shape, target_layer_ids=tuple(layer + case.taps_off_by for layer in shape.target_layer_ids))
        with tempfile.TemporaryDirectory(dir=self._folder) as name:
            save_draft(saved := Path(name), served, draft.state_dict(), None, self._source.name)
            export = export_draft(saved, case.layout, self._source, None, saved / "export", "float32")
            *_, convert_target, convert_draft, serve = commands(LLAMA_CPP, export)
            if not (target_file := self._folder / "target.gguf").exists():
                convert(self._build, [*convert_target[:-1], str(target_file)])
            Path(convert_target[-1]).symlink_to(target_file)
            convert(self._build, convert_draft)
            grammar = "root ::= " + " ".join(f"<[{token}]>" for token in answer)
            request = {"prompt": self._prompt, "n_predict": len(answer), "temperature": 0, "grammar": grammar}
            with serving(self._build, serve, saved / "server.log") as client:
                reply = client.post("/completion", json=request | {"return_tokens": True}).json()
        if reply.get("tokens") != answer:
            raise RuntimeError(f"The server was to write {answer}, and replied {reply.get('tokens', reply)}.")
        return reply["timings"]["draft_n_accepted"]

    @torch.no_grad()
    def _answer(self, draft: Draft) -> list[int]:
        shape, model, ids = draft.architecture, self._model, [*self._prompt, self._anchor]
        weights = TargetWeights.for_tokens(draft.tokens, model.get_input_embeddings().weight, model.lm_head.weight)
        proposer, cached = Proposer(draft, weights, len(ids) + sum(ACCEPTED) + len(ACCEPTED)), 0
        for count in ACCEPTED:
            states = model.base_model(torch.tensor([ids[:-1]]), output_hidden_states=True).hidden_states
            features = torch.cat([states[layer + 1][0, cached:] for layer in shape.target_layer_ids], dim=-1)
            (proposal,) = proposer.propose([ContextRows(0, cached, features, ids[cached + 1 :])], shape.proposals)
            cached = len(ids) - 1
            ids += [*proposal.tokens[:count], next(token for token in self._prompt if token not in proposal.tokens)]
        return ids[len(self._prompt) :]


def main() -> None:
    parser = argparse.ArgumentParser("scripts/check_llama_cpp", description=__doc__)
    parser.add_argument("build", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a folder")
    options = parser.parse_intermixed_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"{min(unknown)} is none of {', '.join(CASES)}")
    failures = 0
    with tempfile.TemporaryDirectory(prefix="lockstep-") as folder:
        check = Check(options.build, options.target, Path(folder))
        for name in options.cases or CASES:
            case = CASES[name]
            accepted = check.accepted(case)
            passed = (accepted == sum(ACCEPTED)) != bool(case.taps_off_by)
            failures += not passed
            verdict = "FAILED" if not passed else "differs, as it must" if case.taps_off_by else "same"
            print(f"{name:<21}{case.layout:<13}{accepted:>2} of {sum(ACCEPTED)} proposals  {verdict}", flush=True)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
