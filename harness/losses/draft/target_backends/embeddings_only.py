"""A target of which a rank loads only the embedding and the output layer, for an export or an estimate."""

from torch import Tensor, nn

from harness.data.batch import TextBatch
from harness.distributed.device import is_simulated
from harness.errors import UserError
from harness.losses.config import BuildContext
from harness.losses.draft.target_backends.base import TargetBackend, WantedStates
from harness.models.language_model import LanguageModel
from harness.models.layer_by_layer import LayerTrace
from harness.models.meta_init import meta_causal_lm
from harness.models.part_loader import PartLoader


class EmbeddingsOnly(TargetBackend):
    def __init__(self, context: BuildContext, wanted: WantedStates, trace: LayerTrace | None = None) -> None:
        """With a `trace`, the logits follow the model's rule, and the final norm is loaded too."""
        source, self._device = context.source, context.world.device
        pretrained = source.causal_lm(context.dtype) if is_simulated() else meta_causal_lm(source, context.dtype)
        model = LanguageModel(pretrained, source.name)
        parts: list[nn.Module] = [pretrained.get_input_embeddings(), pretrained.get_output_embeddings()]
        widths, hidden = tuple(part.weight.shape[1] for part in parts), source.config.hidden_size  # type: ignore[index]
        if widths != (hidden, hidden):
            raise UserError(
                f"{source.setting} cannot be a draft's target: its embedding and output matrices are {widths} wide, "
                f"and its layers {hidden}. Choose another model."
            )
        if trace:
            model.logit_rule = trace.logit_rule
            parts += [pretrained.get_submodule(trace.final_norm)] if trace.final_norm else []
        loaded = nn.ModuleList(parts)
        if is_simulated():
            for part in nn.ModuleList(model.layers).modules():
                part._parameters.clear()
        else:
            PartLoader(source, pretrained).load(loaded.modules())
        loaded.to(self._device).requires_grad_(False)
        super().__init__(model, wanted)

    def run(self, batch: TextBatch) -> Tensor:
        """What a server's states would take up on the device."""
        assert is_simulated()
        return self.head.weight.new_empty(batch.input_ids.numel(), self.wanted.number * self.head.weight.shape[1])
