"""The balance loss of a mixture of experts, over all real tokens of a step, and the load of each expert.

The loss multiplies each expert's share of the step's tokens with its mean probability. The shares carry no gradient,
but backward needs them, so they are counted first: a rank's first micro-batch in its own forward pass, and any others
in an extra pass without autograd.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from harness.data.batch import TextBatch
from harness.distributed.tensors import move
from harness.engine.loss import Output, Ratio, Step
from harness.engine.observer import Findings
from harness.models.language_model import LanguageModel
from harness.models.routing import Routers, Routing, balance_sum, router_sums

TERM = "balance"


class ExpertBalance:
    def __init__(self, model: LanguageModel, routers: Routers, weight: float | None) -> None:
        self._model, self.routers = model, routers
        self.weight = routers.own_weight if weight is None else weight
        self._held_out_load: Tensor | None = None

    def denominators(self, batch: TextBatch) -> dict[str, float]:
        return {TERM: sum(span.length for span in batch.spans)} if self.weight else {}

    def begin_step(self, batches: Sequence[TextBatch], step: Step) -> None:
        self._step, self._is_summed = step, False
        self._top: Tensor | float = 0.0  # [layers, experts]
        for batch in batches[1:] if self.weight else ():
            with self.routers.recording() as layers:
                self._model(move(batch, step.world.device))
            self._top = self._top + router_sums(layers, move(batch.uses(), step.world.device)).top

    def add_to(self, output: Output, layers: list[Routing], uses: Tensor) -> Output:
        """The first call of a step is a collective. Every rank runs at least one micro-batch."""
        sums = router_sums(layers, uses)
        load = sums.load.sum(dim=0)
        terms, metrics = dict(output.terms), {**output.metrics, "expert_load": Ratio(load, load.sum())}
        if not self._step.training:
            self._held_out_load = sums.load if self._held_out_load is None else self._held_out_load + sums.load
        if self.weight:
            if not self._is_summed:
                self._top, self._is_summed = self._step.world.sum(self._top + sums.top), True
            assert isinstance(self._top, Tensor)
            total = balance_sum(sums.probability, self._top, layers[0].chosen.shape[1])
            terms[TERM], metrics[TERM] = self.weight * total, Ratio(total, uses.sum())
        return Output(terms, metrics)

    def evaluate(self, step: Step) -> Findings:
        """Each layer's loads over the held-out examples, since pooled layers would hide one that has collapsed."""
        load, self._held_out_load = self._held_out_load, None
        if load is None:
            return Findings()
        load = step.world.sum(load).cpu().double()
        shares = load / load.sum(dim=1, keepdim=True).clamp(min=1)
        busiest = shares.amax(dim=1) * shares.shape[1]
        rows = [
            {
                "router": number,
                "busiest / even": round(most, 2),
                "idle experts": each.count(0),
                "% of each expert": " ".join(f"{100 * share:.1f}" for share in each),
            }
            for number, (most, each) in enumerate(zip(busiest.tolist(), shares.tolist(), strict=True), start=1)
        ]
        return Findings({"expert_imbalance": torch.max(busiest).item()}, {"expert_load": rows})
