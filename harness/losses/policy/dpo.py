"""Direct preference optimisation and its variants. A [pairs, 2] tensor holds (chosen, rejected)."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from harness.data.batch import TextBatch
from harness.distributed.device import is_simulated
from harness.engine.loss import Output, Prepared, Ratio, Step
from harness.losses.policy.base import PolicyInputs, PolicyLoss, PolicyOptions, TargetTokens
from harness.losses.policy.head import TokenScores, token_scores
from harness.losses.policy.reference import Reference
from harness.models.trainable import TrainableModel


@dataclass(frozen=True)
class Pairs:
    targets: TargetTokens
    reference: Tensor  # [pairs, 2]: summed log-probabilities; 0 where the variant has no reference


@dataclass(frozen=True)
class DpoObjective:
    variant: str
    beta: float
    label_smoothing: float
    margin: float  # SimPO's
    sft_weight: float

    @property
    def per_token(self) -> bool:
        """Whether rewards are means over an answer's tokens, and not sums."""
        return self.variant in ("dpo_norm", "simpo", "ipo")

    @property
    def needs_collision(self) -> bool:
        return self.variant == "wpo"

    def denominators(self, targets: TargetTokens) -> dict[str, float]:
        chosen = targets.counts[0::2]
        return {"preference": len(chosen)} | ({"sft": int(chosen.sum())} if self.sft_weight else {})

    def __call__(self, scores: TokenScores, pairs: Pairs) -> Output:
        counts = pairs.targets.counts.view(-1, 2)
        log_probs = pairs.targets.per_document(scores.log_prob).view(-1, 2)
        lengths = counts.clamp(min=1)
        log_ratios = (log_probs - pairs.reference) / (lengths if self.per_token else 1)
        losses = self._pair_losses(log_ratios[:, 0] - log_ratios[:, 1])
        if self.variant == "wpo":
            alignment = pairs.targets.per_document(scores.log_prob.detach() - scores.collision.log()).view(-1, 2)
            losses = losses * (alignment / lengths).sum(dim=1).exp()

        terms = {"preference": losses.sum()}
        if self.sft_weight:
            terms["sft"] = -self.sft_weight * log_probs[:, 0].sum()
        chosen, rejected = (self.beta * log_ratios).unbind(dim=1)
        per_pair = {
            "preference": losses,
            "reward_chosen": chosen,
            "reward_rejected": rejected,
            "reward_margin": chosen - rejected,
            "reward_accuracy": chosen > rejected,
            "logp_chosen": log_probs[:, 0],
            "logp_rejected": log_probs[:, 1],
        }
        metrics = {name: Ratio(values.sum(), len(values)) for name, values in per_pair.items()}
        for side, name in enumerate(("token_logp_chosen", "token_logp_rejected")):
            metrics[name] = Ratio(log_probs[:, side].sum(), counts[:, side].sum())
        return Output(terms, metrics)

    def _pair_losses(self, difference: Tensor) -> Tensor:
        """`difference` is the chosen answer's log-ratio to the reference, minus the rejected answer's."""
        beta, smoothing = self.beta, self.label_smoothing
        if self.variant == "hinge":
            return (1 - beta * difference).relu()
        if self.variant == "ipo":
            return (difference - 1 / (2 * beta)).square()
        logit = beta * (difference - self.margin)
        return -(1 - smoothing) * logsigmoid(logit) - smoothing * logsigmoid(-logit)


class DpoLoss(PolicyLoss[Pairs]):
    def __init__(
        self,
        model: TrainableModel,
        options: PolicyOptions,
        objective: DpoObjective,
        score_reference: Callable[[], Reference] | None,
    ) -> None:
        super().__init__(model, options, collision=objective.needs_collision)
        self.objective = objective
        self._score_reference = score_reference
        self.reference: Reference | None = None

    def start(self) -> None:
        super().start()
        if self._score_reference and not is_simulated():
            with torch.compiler.set_stance("force_eager"):  # every pair has a length of its own
                self.reference = self._score_reference()

    def prepare_batch(self, batch: TextBatch, step: Step) -> Prepared[PolicyInputs[Pairs]]:
        targets, reference = TargetTokens.of(batch), torch.zeros(len(batch.index), 2)
        if self.reference is not None and not batch.is_filler:
            reference = self.reference.lookup(batch.index, training=step.training)
        return self.prepared(Pairs(targets, reference), targets, self.objective.denominators(targets))

    def score(self, inputs: Pairs) -> Output:
        scores = token_scores(
            *inputs.targets.head_inputs(self.model),
            self.options.chunk_size,
            fused=self.fused_head.enabled,
            collision=self.objective.needs_collision,
        )
        return self.objective(scores, inputs)
