"""A backbone with its heads. Student and teacher are both a `Network`."""

import copy
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor, nn

from harness.distributed.parallel import forward_method
from harness.losses.ibot.heads import Heads
from harness.losses.ibot.terms import FactoredLogits
from harness.losses.ibot.views import Views
from harness.models.vision.backbone import Backbone
from harness.models.vision.frozen import FrozenVit

B = TypeVar("B", Backbone, FrozenVit)
M = TypeVar("M", bound=nn.Module)


class NetworkOutput(NamedTuple):
    cls_tokens: Tensor  # [crops, width], before the head
    cls: FactoredLogits
    patches: FactoredLogits
    patch_tokens: Tensor | None = None  # [global crops x patches, width], if all were wanted


class Network(nn.Module, Generic[B]):
    def __init__(self, backbone: B, heads: Heads) -> None:
        super().__init__()
        self.backbone: B = backbone
        self.cls_head, self.patch_head = heads

    @property
    def heads(self) -> list[nn.Module]:
        return [self.cls_head] if self.patch_head is None else [self.cls_head, self.patch_head]

    def forward(self, views: Views) -> NetworkOutput:
        tokens = self.backbone(views.crops, views.wanted, views.masks, views.kept, views.warps)
        if views.scored is None:
            return self._score(tokens, views.cls_rows)
        output = self._score(tokens.index_select(0, views.scored), views.cls_rows)
        return output._replace(patch_tokens=tokens[views.cls_rows :].clone())

    @forward_method
    def last_blocks(self: "Network[Backbone]", crops: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return self.backbone.last_blocks(crops, count)

    @forward_method
    def score(self, tokens: Tensor, cls_rows: int) -> NetworkOutput:
        """The heads alone. `tokens` holds CLS tokens, then patches."""
        return self._score(tokens, cls_rows)

    def _score(self, tokens: Tensor, cls_rows: int) -> NetworkOutput:
        """The outputs are copies, since FSDP warns about views."""
        cls, patches = slice(cls_rows), slice(cls_rows, None)
        if self.patch_head is not None:
            return NetworkOutput(tokens[cls].clone(), self.cls_head(tokens[cls]), self.patch_head(tokens[patches]))
        features, prototypes = self.cls_head(tokens)
        of_cls, of_patches = (FactoredLogits(features[rows].clone(), prototypes) for rows in (cls, patches))
        return NetworkOutput(tokens[cls].clone(), of_cls, of_patches)

    def forward_flops(self, views: Views) -> float:
        patches = len(views.wanted if views.scored is None else views.scored) - views.cls_rows
        of_heads = sum(
            2 * rows * weight.numel()
            for head, rows in ((self.heads[0], views.cls_rows), (self.heads[-1], patches))
            for weight in head.parameters()
            if weight.shape[1:] > (1,)
        )
        return views.forward_flops(self.backbone) + of_heads


def frozen_copy(module: M) -> M:
    """The weights are cloned here, since `deepcopy` would give a fake tensor a FakeTensorMode of its own."""
    weights = {id(each): nn.Parameter(each.detach().clone(), requires_grad=False) for each in module.parameters()}
    return copy.deepcopy(module, weights)
