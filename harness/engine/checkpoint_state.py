"""A trainer's tensors in torch.distributed.checkpoint's format, which any layout can read.

Keys are `weights/<name in the state_dict>` and `<updater>/<parameter>/<key of its state>`, such as
`adamw/norm.weight/exp_avg`. A tied weight is stored once.
"""

import io
import os
import pickle
import warnings
import zlib
from collections import defaultdict
from collections.abc import Generator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.filesystem import FileSystem

from harness.distributed.tensors import LazyWeights
from harness.engine.optim import Optimizer
from harness.errors import UserError

METADATA = ".metadata"
_WEIGHTS = "weights/"
# One process saves a replicated model, and each rank loads by itself. torch warns about both.
warnings.filterwarnings("ignore", message="torch.distributed is disabled, unavailable or uninitialized")


def tensors_of(loss: nn.Module, optimizer: Optimizer, *, copy_buffers: bool = False) -> dict[str, Tensor]:
    """The live tensors. With `copy_buffers` they all stay as they are until the next optimiser step."""
    state, names = _weights_of(loss, copy_buffers=copy_buffers), {each: name for name, each in loss.named_parameters()}
    for updater in optimizer.updaters:
        for parameter in updater.held:
            state |= {
                f"{updater.name}/{names[parameter]}/{key}": each for key, each in updater.state(parameter).items()
            }
    return state


def weight_shapes(loss: nn.Module) -> dict[str, torch.Size]:
    return {key.removeprefix(_WEIGHTS): tensor.shape for key, tensor in _weights_of(loss).items()}


def _weights_of(loss: nn.Module, *, copy_buffers: bool = False) -> dict[str, Tensor]:
    live, state = loss.state_dict(keep_vars=True), {}
    for name in dict.fromkeys(_stored_names(loss).values()):
        tensor, is_buffer = live[name].detach(), not isinstance(live[name], nn.Parameter)
        state[_WEIGHTS + name] = tensor.clone() if copy_buffers and is_buffer else tensor
    return state


def write(
    state: dict[str, Tensor], folder: Path, group: dist.ProcessGroup | None, *, small_files: bool = False
) -> dict[str, dict[str, int]]:
    """Every rank of `group` writes its shards, and if one fails all raise. Without a group, this process writes all.

    Returns the size and CRC of each file that this process wrote, by name.
    """
    # With any copy-ahead, torch would use device 0 from this thread.
    writer = dcp.FileSystemWriter(folder, single_file_per_rank=not small_files, per_thread_copy_ahead=0)
    writer.fs = files = _ChecksumFileSystem()
    try:
        dcp.save(state, storage_writer=writer, process_group=group, no_dist=group is None)
    except dcp.CheckpointException as failure:  # not an Exception
        causes = [cause for cause, _ in failure.failures.values()]
        raise OSError(str(causes[0].__context__ or causes[0])) from failure
    return files.written


class _ChecksumFile(io.BufferedWriter):
    """torch writes each file from start to end, without seeking."""

    size = crc32 = 0

    def write(self, data: Any) -> int:
        count = super().write(data)
        self.size, self.crc32 = self.size + count, zlib.crc32(data, self.crc32)
        return count


class _ChecksumFileSystem(FileSystem):
    """Describes each file while it is written, as `describe_file` would by reading it back."""

    def __init__(self) -> None:
        self.written: dict[str, dict[str, int]] = {}

    @contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Generator[io.IOBase, None, None]:
        with _ChecksumFile(io.FileIO(path, mode)) as file:
            yield file
        self.written[Path(path).name] = {"bytes": file.size, "crc32": file.crc32}

    def rename(self, path: str | os.PathLike[str], new_path: str | os.PathLike[str]) -> None:
        super().rename(path, new_path)
        self.written[Path(new_path).name] = self.written.pop(Path(path).name)


class CheckpointReader(dcp.FileSystemReader):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._folder = folder

    def read_metadata(self, *_: Any, **__: Any) -> dcp.Metadata:
        return self._metadata

    def restore(self, loss: nn.Module, optimizer: Optimizer) -> None:
        """In place, and without collectives: each rank reads the rows that it holds."""
        shapes, stored_shapes = weight_shapes(loss), self.weight_shapes()
        for name in sorted(shapes.keys() | stored_shapes.keys()):
            if (found := stored_shapes.get(name, "absent")) != (wanted := shapes.get(name, "absent")):
                raise self._mismatch(f"{_WEIGHTS}{name} is {found}", str(wanted))
        self._restore_optimizer(loss, optimizer)
        self.load_weights(loss)

    def weight_shapes(self) -> dict[str, torch.Size]:
        stored: dict[str, Any] = self._metadata.state_dict_metadata
        return {key.removeprefix(_WEIGHTS): each.size for key, each in stored.items() if key.startswith(_WEIGHTS)}

    def load_weights(self, loss: nn.Module, without: tuple[str, ...] = ()) -> None:
        weights = {
            key: each for key, each in _weights_of(loss).items() if not key.removeprefix(_WEIGHTS).startswith(without)
        }
        dcp.load(weights, storage_reader=self, no_dist=True)

    def _restore_optimizer(self, loss: nn.Module, optimizer: Optimizer) -> None:
        """A parameter that has had no gradient yet has no state."""
        parameters = dict(loss.named_parameters())
        updaters = {parameter: updater for updater in optimizer.updaters for parameter in updater.parameters}
        stored: dict[str, Any] = self._metadata.state_dict_metadata
        tensors, states = {}, defaultdict[nn.Parameter, dict[str, Tensor]](dict)
        for key in (key for key in stored if not key.startswith(_WEIGHTS)):
            kind, name, part = key.split("/", 2)
            parameter = parameters.get(name)
            if parameter is None or parameter not in updaters or (updater := updaters[parameter]).name != kind:
                raise self._mismatch(f"{key} is present", "absent")
            if parameter in updater.held:
                empty = updater.empty_state(parameter, part, stored[key].size, stored[key].properties.dtype)
                tensors[key] = states[parameter][part] = empty
        dcp.load(tensors, storage_reader=self, no_dist=True)
        for parameter, state in states.items():
            updaters[parameter].set_state(parameter, state)

    def _mismatch(self, found: str, wanted: str) -> UserError:
        return UserError(
            f"{found} in {self._folder}, but {wanted} in the loss as it is built now. "
            "Resume with the code that wrote it."
        )

    def weights(self, loss: nn.Module) -> LazyWeights:
        """What was `loss.state_dict()`, read one tensor at a time."""
        stored_names = _stored_names(loss)

        def read(name: str) -> Tensor:
            key = _WEIGHTS + stored_names[name]
            stored: Any = self._metadata.state_dict_metadata[key]
            one = {key: torch.empty(stored.size, dtype=stored.properties.dtype)}
            dcp.load(one, storage_reader=self, no_dist=True)
            return one[key]

        return LazyWeights(stored_names, read)

    @cached_property
    def _metadata(self) -> dcp.Metadata:
        with (self._folder / METADATA).open("rb") as file:
            return _MetadataUnpickler(file).load()


class _MetadataUnpickler(pickle.Unpickler):
    """torch stores the index as a pickle. This unpickler allows only the classes that the index uses."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch.distributed.checkpoint.metadata" and name.isidentifier():
            found = super().find_class(module, name)
            if isinstance(found, type) and found.__module__ == module:
                return found
        elif (module == "torch" and isinstance(vars(torch).get(name), torch.dtype)) or (module, name) in {
            ("torch", "Size"),
            ("torch.serialization", "_get_layout"),
            ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
            ("pathlib", "PosixPath"),
            ("pathlib._local", "PosixPath"),
        }:
            return super().find_class(module, name)
        raise UserError(f"The checkpoint's {METADATA} names {module}.{name}, which Lockstep never writes. Use another.")


def _stored_names(loss: nn.Module) -> dict[str, str]:
    """Each name of the `state_dict`, and the first name of the same tensor."""
    first: dict[int, str] = {}
    return {name: first.setdefault(id(tensor), name) for name, tensor in loss.state_dict(keep_vars=True).items()}
