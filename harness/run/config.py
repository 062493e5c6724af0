"""The whole config, typed. Neither this module nor any that it imports may import torch."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any

from annotated_types import Interval

from harness.config.sweeps import SearchConfig, SweepConfig
from harness.data.config import DataConfig
from harness.data.images import config as _images  # noqa: F401 (registers `images`)
from harness.data.images import crop_config as _crops  # noqa: F401 (registers `multicrop`)
from harness.data.loader_config import CollatorConfig, LoaderConfig
from harness.diag.config import DiagConfig
from harness.engine.config import CheckpointConfig, EvalConfig, OptimConfig, ParallelConfig, TrainConfig
from harness.errors import UserError
from harness.losses.config import LossConfig, discover_losses
from harness.models.config import AdapterConfig, ModelConfig
from harness.models.target_config import TargetConfig
from harness.report.config import LogConfig, WandbConfig
from harness.run.plugins import PluginData, PluginObserver

if TYPE_CHECKING:
    from harness.data.examples import Splits
    from harness.models.source import ModelSource

discover_losses()


@dataclass(frozen=True)
class Config:
    seed: Annotated[int, Interval(ge=0, lt=2**63)]
    resume: str | None
    repeat: str | None
    autoload: bool | None
    loss: LossConfig
    model: ModelConfig
    data: DataConfig
    loader: LoaderConfig
    collator: CollatorConfig
    train: TrainConfig
    eval: EvalConfig
    optim: OptimConfig
    parallel: ParallelConfig
    diag: DiagConfig
    checkpoint: CheckpointConfig
    wandb: WandbConfig
    observers: dict[str, PluginObserver]
    adapter: AdapterConfig = field(default_factory=AdapterConfig)
    init_from: str | None = None
    target: TargetConfig = field(default_factory=TargetConfig)
    log: LogConfig = field(default_factory=LogConfig)
    search: SearchConfig = field(default_factory=SearchConfig)
    sweep: SweepConfig = field(default_factory=SweepConfig)

    def __post_init__(self) -> None:
        if self.train.epochs is None:
            self.check_length(self.train.steps)
        if self.adapter.enabled and not self.loss.takes_adapter:
            raise UserError(
                f"adapter=lora is for losses that train a language model, not for loss={self.loss.name}. Drop it."
            )
        if self.target.kind != "local" and not self.loss.has_target:
            raise UserError(
                f"target={self.target.kind} is for losses that imitate a frozen model, as drafts do, not for "
                f"loss={self.loss.name}. Drop it."
            )
        if self.target.kind == "vllm" and self.model.is_builtin:
            raise UserError(f"target=vllm needs a model that a server can load, not {self.model.name}. Set model.name.")
        if self.train.device == "npu" and self.autoload is False:
            raise UserError("train.device=npu needs torch_npu, which autoload=false keeps out. Drop one of the two.")

    def check_length(self, steps: int) -> None:
        self.optim.check_length(steps)

    def load_data(self, source: "ModelSource") -> "Splits[Any]":
        if isinstance(self.data, PluginData):
            return self.data.load(self.loss, source)
        return self.loss.load_data(self.data, source)

    def check_paths(self) -> None:
        self.model.check_paths()
        self.adapter.check_paths()
        self.data.check_paths()
