"""Finds a module's hidden matrices, the parameters that Muon is meant for, by their shapes, names and owners."""

import re

from torch import nn

# Matched against each part of a parameter's path, so that they also cover an adapter inside such a module.
_EMBEDDING_OR_HEAD = re.compile(r"(.*_)?(head|classifier|score|logits|prototypes|router|(un)?emb(ed.*)?)")
_OTHER_CLASSES = re.compile(r"Embedding|Norm|Router")


def find_hidden_matrices(root: nn.Module) -> list[nn.Parameter]:
    """The trainable ones. One with three axes is a stack of experts' matrices."""
    modules = dict(root.named_modules(remove_duplicate=False))
    vocabularies = {module.num_embeddings for module in modules.values() if isinstance(module, nn.Embedding)}
    is_hidden: dict[nn.Parameter, bool] = {}
    for name, parameter in root.named_parameters(remove_duplicate=False):  # a tied weight must pass under each name
        passes = parameter.requires_grad and _is_hidden(name, parameter, modules, vocabularies)
        is_hidden[parameter] = is_hidden.get(parameter, True) and passes
    return [parameter for parameter, passes in is_hidden.items() if passes]


def _is_hidden(name: str, parameter: nn.Parameter, modules: dict[str, nn.Module], vocabularies: set[int]) -> bool:
    *path, own_name = name.split(".")
    *parents, owner = (modules[".".join(path[:depth])] for depth in range(len(path) + 1))
    kind = type(owner).__name__
    if parameter.ndim not in (2, 3) or 1 in parameter.shape[-2:] or "bias" in own_name or _OTHER_CLASSES.search(kind):
        return False
    if any(
        _EMBEDDING_OR_HEAD.fullmatch(part) or _is_router(part, parent)
        for part, parent in zip(path, parents, strict=True)
    ):
        return False
    if parameter.ndim == 3:
        return "Experts" in kind or path[-1:] == ["experts"]
    is_in_a_layer = any(isinstance(parent, nn.ModuleList) for parent in parents)
    return "weight" in own_name and (is_in_a_layer or len(parameter) not in vocabularies)


def _is_router(name: str, parent: nn.Module) -> bool:
    """Without experts beside it, a `gate` is part of a gated MLP."""
    return name == "gate" and any("expert" in sibling for sibling, _ in parent.named_children())
