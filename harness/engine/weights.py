"""Tensors that may be sharded, or may lie elsewhere until they are read."""

from collections.abc import Callable, Iterable, Iterator, Mapping

from torch import Tensor

from harness.trace import scope
from harness.world import World


class LazyWeights(Mapping[str, Tensor]):
    """Keeps nothing, so a reader that writes as it goes never holds the whole model."""

    def __init__(self, names: Iterable[str], fetch: Callable[[str], Tensor]) -> None:
        self._names, self._fetch = dict.fromkeys(names), fetch

    def __getitem__(self, name: str) -> Tensor:
        if name not in self:
            raise KeyError(name)
        return self._fetch(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def local_part(tensor: Tensor) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def whole(tensor: Tensor) -> Tensor:
    """A collective, if the tensor is sharded."""
    if not hasattr(tensor, "full_tensor"):
        return tensor
    with scope("wait"):
        return tensor.full_tensor()


def own_rows(sharded: Tensor, world: World) -> slice:
    """FSDP cuts the first axis as `torch.chunk` does, so the last ranks may hold fewer rows, or none."""
    start = min(world.rank * -(-len(sharded) // world.size), len(sharded))
    return slice(start, start + len(local_part(sharded)))
