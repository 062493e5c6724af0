"""A user's own collator, which misbehaves on rank 1."""

import os
import time
from contextlib import ExitStack
from dataclasses import dataclass

from harness.data.loader_config import CollatorConfig
from tests.support.delays import pretended_delays

_UNTIL_EXIT = ExitStack()


@dataclass(frozen=True)
class FaultyConfig(CollatorConfig):
    fault: str

    def build(self):
        from harness.data.collators import SingleCollator

        fault, calls = self.fault if os.environ["RANK"] == "1" else "none", []
        delay = _UNTIL_EXIT.enter_context(pretended_delays())

        class Faulty(SingleCollator):
            def __call__(self, offered):
                calls.append(None)
                if fault == "late":
                    time.sleep(0.25)  # the part that its peer really waits for
                    delay(60)
                if fault == "crash" and len(calls) == 3:
                    raise ZeroDivisionError("planted on rank 1")
                return super().__call__(offered)

        if fault == "start":
            raise OSError("planted before the start")
        return Faulty()
