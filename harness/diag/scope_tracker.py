"""Tracks the scopes and modules that the running code is in, in the backward pass too.

Autograd gives nodes increasing sequence numbers during the forward pass, so a node's number identifies the module
that created it. This needs no tensor hooks and does not change the graph.
"""

import contextlib
import inspect
import sys
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from harness import trace
from harness.diag.diagnostic import Diagnostic
from harness.distributed.waits import in_backward

_INTERNAL_FILES = (__file__, trace.__file__, contextlib.__file__)
_PHASE_DEPTH = 2  # step > forward, which the backward pass replaces with step > backward


@dataclass(frozen=True, eq=False)
class Frame:
    """One call of a scope or module."""

    name: str
    site: str  # file:line
    is_module: bool = False
    in_backward: bool = False


ScopePath = tuple[Frame, ...]  # from the step inwards


class ModuleNames:
    """Maps modules to dotted names. One outside `root`, such as a frozen target, is named after its class."""

    def __init__(self, root: nn.Module) -> None:
        self._names = WeakKeyDictionary({module: name or type(root).__name__ for name, module in root.named_modules()})
        self._roots: list[str] = []

    def __call__(self, module: nn.Module) -> str:
        if module not in self._names:
            self._roots.append(kind := type(module).__name__)
            count = self._roots.count(kind) if any(True for _ in module.parameters()) else 1
            for name, inner in module.named_modules(prefix=kind if count == 1 else f"{kind}#{count}"):
                self._names.setdefault(inner, name)
        return self._names[module]


class ScopeTracker(trace.Listener):
    def __init__(self, owner: Diagnostic, root: nn.Module) -> None:
        self.on_change: Callable[[ScopePath], None] = lambda _: None  # called with each new path
        self._guarded, self._name_of = owner.guarded, ModuleNames(root)
        self._thread = threading.get_ident()
        self._open: ScopePath = (Frame("step", _caller()),)
        self._first_nodes: list[int] = []  # autograd's next sequence number at each change of path
        self._origins: list[ScopePath] = []  # the forward path after each change
        self._origin: ScopePath = ()  # the forward path of the running autograd node

    @contextlib.contextmanager
    def tracking(self) -> Iterator[None]:
        with (
            trace.listening(self),
            register_module_forward_pre_hook(self._enter_module),
            register_module_forward_hook(self._exit_module, always_call=True),
        ):
            yield

    def current_path(self) -> ScopePath:
        node = torch._C._current_autograd_node()
        if node is None:
            return self._open
        inner = tuple(frame for frame in self._open if frame.in_backward)
        if any(frame.is_module for frame in inner):  # activation checkpointing is recomputing a module
            return self._open
        if not hasattr(node, "variable"):  # AccumulateGrad has no sequence number, so it keeps the previous path
            index = bisect_right(self._first_nodes, node._sequence_nr())
            self._origin = self._origins[index - 1] if index else ()
        outer = self._open[: len(self._open) - len(inner)]
        return (*outer, *(frame for frame in self._origin if frame not in outer), *inner)

    def enter(self, name: str) -> None:
        self._guarded(lambda: self._push(name, _caller(), is_module=False))

    def exit(self, name: str) -> None:
        self._guarded(self._set_path, self._open[:-1])

    def _enter_module(self, module: nn.Module, _: Any) -> None:
        if self._is_tracked(module):
            self._guarded(lambda: self._push(self._name_of(module), _definition(module), is_module=True))

    def _exit_module(self, module: nn.Module, *_: Any) -> None:
        if self._is_tracked(module):
            self.exit("")

    def _is_tracked(self, module: nn.Module) -> bool:
        """The hooks are global, so ignore calls from the loader's thread. Autograd's own threads do count."""
        in_the_step = threading.get_ident() == self._thread or in_backward()
        return in_the_step and not isinstance(module, DistributedDataParallel)

    def _push(self, name: str, site: str, *, is_module: bool) -> None:
        self._set_path((*self._open, Frame(name, site, is_module, in_backward())))

    def _set_path(self, path: ScopePath) -> None:
        self._open = path
        if not in_backward():
            self._first_nodes.append(torch.autograd._get_sequence_nr())
            self._origins.append(path[_PHASE_DEPTH:])
        self.on_change(self.current_path())


def _caller() -> str:
    """The file and line of the `with scope(...)` being entered, or of the function that it decorates."""
    frame: Any = sys._getframe(1)
    while frame and frame.f_code.co_filename != trace.__file__:
        frame = frame.f_back
    while frame and frame.f_code.co_filename in _INTERNAL_FILES:
        if code := getattr(frame.f_locals.get("func"), "__code__", None):
            return _site(code.co_filename, code.co_firstlineno)
        frame = frame.f_back
    return _site(frame.f_code.co_filename, frame.f_lineno) if frame else ""


def _definition(module: nn.Module) -> str:
    code = getattr(inspect.unwrap(module.forward), "__code__", None)
    return _site(code.co_filename, code.co_firstlineno) if code else ""


def _site(file: str, line: int) -> str:
    return f"{'/'.join(PurePath(file).parts[-2:])}:{line}"
