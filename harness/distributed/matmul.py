"""float32 matrix products through oneDNN, on AMD processors with AVX-512, where torch's MKL uses only AVX2.

It replaces torch's CPU kernels of `mm` and `addmm`, so that any model and loss gains, and autograd and the tracers see
the usual operators. Small products stay with MKL.
"""

import os
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from harness.distributed.device import FastPath, probe_tensors

_MIN_MULTIPLIES = 2**26  # below this, compiling a kernel for a new shape costs more than it saves
_MIN_SIDE = 16
_BLOCK_ELEMENTS = 2**18  # oneDNN has no `out`, so a large result is made in blocks that stay in cache
_CACHED_KERNELS = 32


def reset_onednn() -> None:
    """Call before a job computes anything: oneDNN reads its variables once, and GELU and bfloat16 use it too."""
    ONEDNN_MATMUL.enabled = False
    # By default it keeps 1,024 kernels. Each pins megabytes of the heap, and most steps bring new shapes.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(_CACHED_KERNELS))


def _suits(kind: str, dtype: torch.dtype) -> bool:
    cpu = torch.cpu.get_capabilities()
    return kind == "cpu" and dtype == torch.float32 and "AMD" in cpu.get("cpu_name", "") and bool(cpu.get("avx512_f"))


def _probe(device: torch.device, _: torch.dtype) -> list[Tensor]:
    _replace_kernels()
    inputs = probe_tensors([(256, 512), (512, 512), (512,)], device, torch.float32)
    output = torch.nn.functional.linear(*(each.requires_grad_() for each in inputs))
    return [output, *torch.autograd.grad(output, inputs, output)]


ONEDNN_MATMUL = FastPath("matrix products through oneDNN", _probe, _suits)


@cache
def _replace_kernels() -> torch.library.Library:
    """For the rest of the process. While the path is disabled, each passes its arguments on to torch's own."""
    library = torch.library.Library("aten", "IMPL")
    kernels: dict[str, Callable[..., Tensor]] = {"mm": _mm, "mm.out": _mm, "addmm": _addmm, "addmm_": _addmm_}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, kernel in kernels.items():
            plain = torch.library.get_kernel(f"aten::{name}", "CPU")
            library.impl(name, partial(_dispatch, kernel, plain), "CPU", with_keyset=True)
    return library


def _dispatch(kernel: Callable[..., Tensor], plain: Any, keys: Any, *operands: Tensor, **options: Any) -> Tensor:
    if ONEDNN_MATMUL.enabled and _is_supported(*operands, **options) and torch.backends.mkldnn.enabled:
        return kernel(*operands, **options)
    return plain.call_boxed(keys, *operands, **options)


def _is_supported(*operands: Tensor, out: Tensor | None = None, **scales: float) -> bool:
    *added, left, right = operands
    if left.ndim != 2 or right.ndim != 2:
        return False
    (rows, inner), (other, columns) = left.shape, right.shape
    if rows * inner * columns < _MIN_MULTIPLIES or min(rows, inner, columns) < _MIN_SIDE or inner != other or scales:
        return False
    return (
        all(each.dtype == torch.float32 for each in operands)
        and all(each.shape in ((rows, columns), (columns,)) for each in added)
        and (out is None or (out.shape, out.dtype) == ((rows, columns), torch.float32))
        and (right.is_contiguous() or right.T.is_contiguous())  # for other strides oneDNN has only a slow kernel
    )


def _mm(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    return _product(left, right).contiguous() if out is None else _by_blocks(Tensor.copy_, out, left, right)


def _addmm(added: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return _mm(left, right).add_(added)


def _addmm_(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return _by_blocks(Tensor.add_, total, left, right)


def _by_blocks(store: Callable[[Tensor, Tensor], Tensor], result: Tensor, left: Tensor, right: Tensor) -> Tensor:
    rows, columns = result.shape
    if _is_cheaper_transposed(left, right):
        store(result, _product(left, right))
    elif columns > rows and right.T.is_contiguous():
        size = max(_BLOCK_ELEMENTS // rows, 256)
        for block, factor in zip(result.split(size, dim=1), right.split(size, dim=1), strict=True):
            store(block, _product(left, factor))
    else:
        size = max(_BLOCK_ELEMENTS // columns, 256)
        for block, factor in zip(result.split(size), left.split(size), strict=True):
            store(block, _product(factor, right))
    return result


def _product(left: Tensor, right: Tensor) -> Tensor:
    linear = torch.ops.mkldnn._linear_pointwise.default
    if _is_cheaper_transposed(left, right):
        return linear(right.T, left, None, "none", [], "").T
    return linear(left, right.T, None, "none", [], "")


def _is_cheaper_transposed(left: Tensor, right: Tensor) -> bool:
    """oneDNN copies a transposed left factor, as a weight's gradient has. The result may be the smaller to copy."""
    return left.T.is_contiguous() and right.shape[1] < len(right)
