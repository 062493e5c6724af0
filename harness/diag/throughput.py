"""Throughput and MFU, from counts summed over all micro-batches and ranks."""

import re
from collections.abc import Container

from harness.engine.observer import Observer, StepRecord

# Dense bfloat16. The PCIe and NVL cards of the same names are slower, so they count as unknown.
_PEAK_TFLOPS = {
    r"\bA100\b": 312.0,
    r"\bH100\b(?!.*(PCIe|NVL))": 990.0,
    r"\bH200\b(?!.*NVL)": 989.0,
    r"\bB200\b": 2250.0,
}


def bf16_peak_tflops(device_name: str) -> float | None:
    return next((peak for pattern, peak in _PEAK_TFLOPS.items() if re.search(pattern, device_name)), None)


class Throughput(Observer):
    def __init__(self, ranks: int, peak_tflops: float | None, traced: Container[int] = ()) -> None:
        self._traced = traced
        self._ranks = ranks
        self._peak_tflops = peak_tflops

    def on_step(self, record: StepRecord) -> None:
        if not record.step:
            return
        numbers, seconds = record.numbers, record.numbers["time/step"]
        if tokens := numbers.get("data/tokens"):
            padding = numbers.get("data/padding", 0)
            numbers["data/padding_share"] = padding / (tokens + padding)
        if record.step in self._traced:
            numbers["time/traced"] = 1
            return
        numbers["throughput/examples_per_second"] = numbers["data/examples"] / seconds
        if tokens:
            numbers["throughput/tokens_per_second"] = tokens / seconds
        if flops := numbers["data/flops"]:
            numbers["throughput/tflops_per_device"] = tflops = flops / 1e12 / seconds / self._ranks
            if self._peak_tflops:
                numbers["throughput/mfu"] = tflops / self._peak_tflops
