"""The draft network. Its tensor names are the ones that servers load."""

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from harness.losses.draft.architecture import Architecture
from harness.losses.draft.attention import Attend
from harness.losses.draft.heads import ConfidenceHead, MarkovHead
from harness.losses.draft.layers import Layer, RMSNorm, Rotation


class DraftModel(nn.Module):
    """It has no embedding or output matrix of its own: it borrows the target's, frozen."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        hidden = architecture.hidden_size
        self.fc = nn.Linear(len(architecture.target_layer_ids) * hidden, hidden, bias=False)
        self.hidden_norm = RMSNorm(hidden, architecture.rms_norm_eps)
        self.layers = nn.ModuleList(Layer(architecture, number) for number in range(architecture.num_layers))
        self.norm = RMSNorm(hidden, architecture.rms_norm_eps)
        self.markov_head = MarkovHead(architecture, architecture.head)
        self.confidence_head = ConfidenceHead(architecture, architecture.head)
        self.apply(_initialise)

    def forward(
        self,
        features: Tensor,  # [context rows, taps x hidden]
        feature_positions: Tensor,  # [context rows]
        anchor_tokens: Tensor,  # [blocks]
        anchor_positions: Tensor,  # [blocks]
        embedding_weight: Tensor,
        attend: Attend,
    ) -> Tensor:
        """The hidden state of every slot, [blocks, block size, hidden]."""
        shape = self.architecture
        offsets = torch.arange(shape.block_size, device=features.device)
        tokens = torch.where(offsets == 0, anchor_tokens[:, None], shape.mask_token_id)
        slots = embedding(tokens.flatten(), embedding_weight).float()
        slot_rotation = Rotation.at((anchor_positions[:, None] + offsets).flatten(), shape)
        context, context_rotation = self.hidden_norm(self.fc(features)), Rotation.at(feature_positions, shape)
        for layer in self.layers:
            slots = layer(slots, slot_rotation, context, context_rotation, attend)
        return self.norm(slots).unflatten(0, (-1, shape.block_size))


def _initialise(module: nn.Module) -> None:
    if isinstance(module, nn.Linear | nn.Embedding):
        nn.init.normal_(module.weight, std=0.02)
    if isinstance(module, nn.Linear) and module.bias is not None:
        nn.init.zeros_(module.bias)
