"""Finds the weights that a run has trained, and those that it starts from under `init_from`."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.engine.saved_weights import SavedWeights
from harness.errors import UserError
from harness.io.paths import absolute_path
from harness.io.run_folder import RunRecord
from harness.models.config import AdapterConfig
from harness.report.ranking import run_or_best_job
from harness.terminal import shown_path

log = logging.getLogger(__name__)


def trained_weights(record: RunRecord) -> tuple[SavedWeights, str]:
    """With their digest: the checkpoint that was named, a finished run's last step, or else the newest checkpoint."""
    checkpoints = [record.checkpoint] if record.checkpoint else record.folder.checkpoints.checkpoints()
    candidates = [SavedWeights(each.path.absolute(), each.step) for each in checkpoints]
    if record.status == "finished" and not record.checkpoint:
        last = record.metadata["steps"]
        candidates = [each for each in candidates if each.step == last]
        candidates.append(SavedWeights(record.folder.export.absolute(), last))
    for weights in candidates:
        if digest := weights.digest():
            return weights, digest
        if weights.is_checkpoint and not record.checkpoint:
            log.warning("%s is damaged, and is passed over.", shown_path(weights.path))
    if record.checkpoint:
        raise UserError(f"{record.checkpoint.path} is damaged: {record.checkpoint.damage()}. Name another checkpoint.")
    if record.status == "finished":
        raise UserError(
            f"{record.path} has no intact checkpoint of its last step, and no safetensors file in export/. "
            "Name an earlier checkpoint, or train again with checkpoint.keep_finished=true."
        )
    raise UserError(
        f"{record.path} has no intact checkpoint; its status is {record.status}. Wait for its first save, or name "
        "another run."
    )


@dataclass(frozen=True)
class InitialWeights:
    """`init_from`, pinned to what it meant when the run began. The run that it names may train on, or be deleted."""

    weights: SavedWeights
    digest: str
    named: str  # the value of `init_from`, as an absolute path
    origin: str  # the folder that held the weights
    revision: str  # of that run's model
    rate: float | None  # of their last step
    adapter: dict[str, Any] | None = None  # that run's settings

    @classmethod
    def find(cls, init_from: str, earlier: RunRecord | None = None) -> "InitialWeights":
        """`earlier` is the run that is continued, repeated or evaluated."""
        named = absolute_path(init_from, Path.cwd())
        if earlier and (pinned := earlier.metadata.get("init_from", {})).get("named") == named:
            return cls._pinned(earlier, **pinned)
        try:
            record = RunRecord.open(run_or_best_job(Path(named)))
            weights, digest = trained_weights(record)
        except UserError as error:
            raise UserError(f"init_from={init_from}: {error}") from error
        rate, adapter = record.folder.rate_at(weights.step), record.settings.get("adapter")
        return cls(weights, digest, named, str(weights.path), record.revision, rate, adapter)

    def check_adapter(self, adapter: AdapterConfig) -> None:
        """The weights do not show how an adapter's output is scaled."""
        if not (self.adapter and self.adapter["kind"] == adapter.kind == "lora"):
            return
        start, alpha = self.adapter["warm_start"], self.adapter["alpha"]
        if bool(start) != bool(adapter.warm_start) or (not start and alpha != adapter.alpha):
            wanted = f"adapter.warm_start={start}" if start else f"adapter.alpha={alpha} and no adapter.warm_start"
            raise UserError(
                f"init_from={self.named} was trained with {wanted}, which scales its adapter. Use the same."
            )

    @classmethod
    def _pinned(cls, earlier: RunRecord, step: int, **fields: Any) -> "InitialWeights":
        initial = cls(SavedWeights(earlier.folder.checkpoints.initial.absolute(), step), **fields)
        for weights in (initial.weights, SavedWeights(Path(initial.origin), step)):
            if weights.digest() == initial.digest:
                return replace(initial, weights=weights)
        raise UserError(
            f"{earlier.path} began from the weights in {initial.origin}, which are gone or have changed, and it has no "
            "intact copy of them. Put them back, or start a new run."
        )

    def as_metadata(self) -> dict[str, Any]:
        return {"step": self.weights.step} | {name: value for name, value in vars(self).items() if name != "weights"}
