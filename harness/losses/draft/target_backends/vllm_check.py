"""Finds out which states a server returns, since neither its replies nor its files say so."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from harness.errors import UserError
from harness.models.source import ModelSource
from harness.models.structure import max_positions
from harness.terminal import command_line

log = logging.getLogger(__name__)

PROBE_TEXT = "The ferry leaves at seven, so we packed bread, two maps and a torch the night before."
_FLOAT32_TOLERANCE, _HALF_TOLERANCE = 1e-3, 0.05


def serve_advice(source: ModelSource, states: list[int], length: int, folder: Path) -> str:
    """How to start a server for prompts of up to `length` tokens. State i is the output of layer i - 1."""
    taps = {"hf_config": {"eagle_aux_hidden_state_layer_ids": sorted(set(states))}}
    speculative = {"method": "extract_hidden_states", "num_speculative_tokens": 1, "draft_model_config": taps}
    connector = {"kv_connector": "ExampleHiddenStatesConnector", "kv_role": "kv_producer"}
    transfer = {**connector, "kv_connector_extra_config": {"shared_storage_path": str(folder.absolute())}}
    name, revision = source.location
    words = ["vllm", "serve", name, *(["--revision", revision] if revision else [])]
    words += ["--trust-remote-code"] * source.settings.trust_remote_code
    if length >= (max_positions(source.config) or length + 1):  # it wants room for a token that it never runs
        words = ["env", "VLLM_ALLOW_LONG_MAX_MODEL_LEN=1", *words, "--max-model-len", str(length + 1)]
    for flag, value in (("--speculative-config", speculative), ("--kv-transfer-config", transfer)):
        words += [flag, json.dumps(value, separators=(",", ":"))]
    return (
        "This command starts a server that fits the run. Add --tensor-parallel-size as needed, and let "
        f"shared_storage_path be a folder that every rank sees:\n  {command_line(*words)}"
    )


@dataclass(frozen=True)
class StateCheck:
    reference: Tensor  # [tokens, layers + 1, hidden], of the probe
    wanted: list[int]
    tolerance: float | None
    model: str  # the setting that names it
    advice: str

    def columns(self, url: str, states: Tensor) -> list[int]:
        """Where the wanted states are among those that a server gave for the probe. It may give others too."""
        tolerance = self.tolerance or (_FLOAT32_TOLERANCE if states.dtype == torch.float32 else _HALF_TOLERANCE)
        errors = torch.stack([self._errors(column) for column in states.float().unbind(1)])  # [columns, layers + 1]
        least, nearest = errors.min(dim=1)
        if (worst := float(least.max())) > tolerance:
            raise UserError(
                f"target.url={url} does not serve {self.model}: one of its states is {worst:.2g} of its norm away from "
                f"the nearest of that model's, and target.tolerance allows {tolerance:g}. Raise that only for a server "
                f"that quantises the model. {self.advice}"
            )
        if not all((errors[:, state] == least).any() for state in self.wanted):
            raise UserError(
                f"target.url={url} returns the states {nearest.tolist()}, but this run needs "
                f"{sorted(set(self.wanted))}. State i is the output of layer i - 1. {self.advice}"
            )
        log.info("%s returns the states %s, within %.1e.", url, nearest.tolist(), worst)
        return errors[:, self.wanted].argmin(dim=0).tolist()

    def _errors(self, column: Tensor) -> Tensor:
        """The median over tokens: rounding may send a token to other experts, and the first has outsize values."""
        distances = (column[:, None] - self.reference).norm(dim=-1)
        return (distances / self.reference.norm(dim=-1).clamp_min(1e-30)).median(dim=0).values
