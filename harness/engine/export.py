"""The export at the end of a run. Only rank 0 writes it, and all ranks learn whether that failed."""

import logging
from collections.abc import Callable, Mapping

from torch import Tensor

from harness.distributed.parallel import Parallel
from harness.distributed.world import is_broken_collective
from harness.engine.loss import AnyLoss
from harness.io.files import out_of_space
from harness.trace import scope

Export = Callable[[Mapping[str, Tensor]], None]  # takes the full state dict, on rank 0
log = logging.getLogger(__name__)


def try_export(parallel: Parallel[AnyLoss], export: Export) -> str | None:
    """Every rank must call it. Returns why it failed, if it did."""
    cause = None

    def attempt(weights: Mapping[str, Tensor]) -> None:
        nonlocal cause
        try:
            export(weights)
        except Exception as error:
            if is_broken_collective(error):
                raise
            log.exception("The export failed.")
            reason = out_of_space(error) or f"{type(error).__name__}: {error} (the traceback is in rank 0's log)"
            cause = f"The export could not be written: {reason}."

    with scope("export"):
        parallel.with_full_state_dict(attempt, "exporting the model")
    return parallel.world.broadcast(cause)
