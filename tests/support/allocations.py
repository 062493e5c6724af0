"""Two measures of the peak of the tensors that a CPU really allocates. Enter either before those tensors are made."""

import gc
import weakref

from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass_type

from harness.diag.operators import tensors_in

_MARK = "measured from here"


class AllocatorEvents:
    """Sees kernels' workspaces too, but not what another thread frees, as gloo's do."""

    def __enter__(self):
        gc.collect()  # or what an earlier recording saw allocated would be freed in this one
        self._profiler = profile(activities=[ProfilerActivity.CPU], profile_memory=True).__enter__()
        return self

    def reset_peak(self):
        with record_function(_MARK):
            pass

    def __exit__(self, *error):
        self._profiler.__exit__(*error)
        total = self.peak = 0
        for event in sorted(self._profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns()):
            total += event.nbytes() if event.name() == "[memory]" else 0
            self.peak = total if event.name() == _MARK else max(self.peak, total)


class LiveStorages(TorchDispatchMode):
    """Adds up all storages that are alive, after each operator."""

    def __init__(self):
        super().__init__()
        self._storages, self.peak = weakref.WeakSet(), 0

    def reset_peak(self):
        self.peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(map(is_traceable_wrapper_subclass_type, types)):
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        self._storages.update(tensor.untyped_storage() for tensor in tensors_in([args, result]))
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self._storages))
        return result
