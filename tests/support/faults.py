"""A user's own collator, which misbehaves on rank 1."""

import os
import time
from dataclasses import dataclass

from harness.data.loader_config import CollatorConfig


@dataclass(frozen=True)
class FaultyConfig(CollatorConfig):
    fault: str

    def build(self):
        from harness.data.collators import SingleCollator

        fault, calls = self.fault if os.environ["RANK"] == "1" else "none", []

        class Faulty(SingleCollator):
            def __call__(self, offered):
                calls.append(None)
                if fault == "late":
                    time.sleep(0.25)
                if fault == "crash" and len(calls) == 3:
                    raise ZeroDivisionError("planted on rank 1")
                return super().__call__(offered)

        if fault == "start":
            raise OSError("planted before the start")
        return Faulty()
