"""Helpers for tensors that may be sharded, and a state dict that is fetched on demand."""

from collections.abc import Callable, Iterable, Iterator, Mapping

from torch import Tensor

from harness.distributed.world import World
from harness.trace import scope


class LazyWeights(Mapping[str, Tensor]):
    """Caches nothing, so a reader that writes as it goes never holds the full model."""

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


def full_tensor(tensor: Tensor) -> Tensor:
    """A collective, if the tensor is sharded."""
    if not hasattr(tensor, "full_tensor"):
        return tensor
    with scope("wait"):
        return tensor.full_tensor()


def local_rows(sharded: Tensor, world: World) -> slice:
    """FSDP cuts the first axis as `torch.chunk` does, so the last ranks may hold fewer rows, or none."""
    start = min(world.dp_rank * -(-len(sharded) // world.dp_size), len(sharded))
    return slice(start, start + len(local_part(sharded)))
