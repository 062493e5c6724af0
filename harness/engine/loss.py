"""The interface of a loss. A loss returns sums; the engine divides them by counts that are reduced over ranks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor, nn

from harness.data.batch import Batch
from harness.data.examples import FILLER_INDEX
from harness.data.randomness import keyed_rng
from harness.distributed.device import FastPath
from harness.distributed.parallel import forward_method
from harness.distributed.world import World
from harness.engine.hidden_matrices import find_hidden_matrices
from harness.engine.observer import Findings
from harness.models.trainable import TrainableModel, export_weights

B = TypeVar("B", bound=Batch)
Inputs = TypeVar("Inputs")


@dataclass(frozen=True)
class Step:
    number: int  # from 1; in an evaluation, the number of steps trained so far
    total: int
    epoch: int
    seed: int
    training: bool
    world: World

    def rng(self, index: int, purpose: str) -> np.random.Generator:
        """The random stream of one example: the same on any rank, new each epoch, fixed in evaluation."""
        return keyed_rng(self.seed, purpose, int(self.training), self.epoch, index - FILLER_INDEX)


@dataclass(frozen=True)
class Prepared(Generic[Inputs]):
    """One micro-batch, ready for `forward`."""

    inputs: Inputs  # the engine moves the tensors in it, through dataclasses, tuples, lists and dicts
    denominators: Mapping[str, float]  # per term: this micro-batch's part of the step's denominator
    is_empty: bool = False  # nothing to learn from, whatever the denominators say
    flops: float = 0.0  # of forward and backward on real tokens, for MFU; 0 if unknown
    work: float | None = None  # what is computed, padding included, in any unit; None counts examples


class Ratio(NamedTuple):
    """A metric, divided only once both parts are summed over micro-batches and ranks. Scalars or vectors."""

    numerator: Tensor
    denominator: Tensor | float


class Output(NamedTuple):
    """Every call must return the same names, whatever the batch holds."""

    terms: Mapping[str, Tensor]  # weighted numerators: loss = sum of term / its denominator over the whole step
    metrics: Mapping[str, Ratio]


@dataclass(frozen=True)
class ParameterGroup:
    """Parameters that share factors on the scheduled learning rate and on the weight decay."""

    parameters: list[nn.Parameter]
    lr_scale: Callable[[Step], float] = field(default=lambda step: 1.0)
    decay_scale: Callable[[Step], float] = field(default=lambda step: 1.0)


class Loss(nn.Module, Generic[B, Inputs]):
    """A trainable model with its objective.

    Compute with parameters only in `start`, `prepare` and `forward`, which the engine wraps, and pass any weight that a
    hand-written gradient needs as an input of its autograd function. Keep frozen models out of the module
    tree, so that they are neither broadcast nor saved. A checkpoint holds the `state_dict` and nothing else.
    """

    not_inherited: ClassVar[tuple[str, ...]] = ()  # beginnings of the names that `init_from` neither needs nor loads

    @forward_method
    def check_models(self) -> None:
        """Called before `start`, when a model that FSDP fills has its weights."""
        for model in self.trainable_models().values():
            model.check(packs=model.packs)

    @forward_method
    def start(self) -> None:
        """Called once on every rank, wrapped like `prepare`, while the weights are still the initial ones."""

    def initial_rows(self, name: str, rows: slice) -> Tensor:
        """The initial value of one rank's shard, for a loss that FSDP finds built on the meta device."""
        for prefix, model in self.trainable_models().items():
            if name.startswith(f"{prefix}."):
                return model.initial_rows(name.removeprefix(f"{prefix}."), rows)
        raise NotImplementedError

    @forward_method
    def prepare(self, batches: Sequence[B], step: Step) -> Sequence[Prepared[Inputs]]:
        """Prepare all of this rank's micro-batches, fillers included, before the step's first forward pass.

        Every rank runs it for each step, held-out ones too, without autograd, so step-wide collectives belong here.
        """
        return [self.prepare_batch(batch, step) for batch in batches]

    def prepare_batch(self, batch: B, step: Step) -> Prepared[Inputs]:
        """Override this instead of `prepare` when micro-batches can be prepared independently."""
        raise NotImplementedError

    def forward(self, inputs: Inputs) -> Output:
        """Use every trainable parameter, even for a batch that has nothing to learn from."""
        raise NotImplementedError

    def export(self, weights: Mapping[str, Tensor], folder: Path) -> None:
        """Write the trained model from the full `state_dict`, which is gathered as it is read. Called on rank 0."""
        export_weights(self.trainable_models(), weights, folder)

    def evaluate(self, step: Step) -> Findings:
        """Results beyond the held-out terms and metrics. Called on every rank; rank 0's result is logged."""
        return Findings()

    def conclude(self, weights: Mapping[str, Tensor], step: Step, evaluation: Mapping[str, float]) -> Findings:
        """Add to the last evaluation from the full `state_dict`, for example by decoding. Called on rank 0."""
        return Findings()

    def after_restore(self) -> None:
        """Called on every rank once saved weights are loaded, to rebuild what is derived from buffers."""

    def after_update(self, step: Step) -> None:
        """Called on every rank after each optimiser step, for example to update an EMA teacher."""

    def shard_units(self) -> list[nn.Module]:
        """Submodules that FSDP gathers one at a time. Tied weights must not be split between them."""
        return [unit for model in self.trainable_models().values() for unit in model.shard_units()]

    def bf16_modules(self) -> list[nn.Module]:
        """Submodules whose weights are bfloat16 copies under `train.precision=bf16`, from their first call in a pass.

        All other weights stay float32, under autocast. FSDP gathers a unit in bfloat16 if these hold all its weights.
        """
        return [part for model in self.trainable_models().values() for part in (model.model, *model.shard_units())]

    def fast_paths(self) -> list[FastPath]:
        """To be probed before `start`. By default, those that are attributes of this module or a submodule."""
        return [value for module in self.modules() for value in vars(module).values() if isinstance(value, FastPath)]

    def compile_parts(self) -> None:
        """Called if `train.compile` is set. Compile in place, so that the `state_dict` keeps its names."""
        self.compile()

    def parameter_groups(self) -> list[ParameterGroup]:
        trainable = self.trainable()
        return [
            ParameterGroup([parameter for parameter in trainable if parameter.ndim > 1]),
            ParameterGroup([parameter for parameter in trainable if parameter.ndim <= 1], decay_scale=lambda _: 0.0),
        ]

    def hidden_matrices(self) -> list[nn.Parameter]:
        """What Muon updates under `optim=muon`: matrices, or stacks of them. AdamW updates the rest."""
        return find_hidden_matrices(self)

    def clipping_groups(self) -> list[list[nn.Parameter]]:
        """Sets of parameters whose gradient norms are clipped separately."""
        return [self.trainable()]

    def trainable_models(self) -> dict[str, TrainableModel]:
        """Those from `context.trainable_model()`, by their names in this module."""
        return {name: module for name, module in self.named_modules() if isinstance(module, TrainableModel)}

    def trainable(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]


AnyLoss = Loss[Any, Any]
