"""A GPU's clock, temperature, power and throttle reasons, read through NVML on a thread of their own."""

import logging
import statistics
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_MAX_SAMPLES = 3600
_THROTTLE_REASONS = {  # NVML's bits, without the one for an idle GPU
    0x2: "a clock setting",
    0x4: "its power cap",
    0x8: "a hardware slowdown",
    0x10: "sync boost",
    0x20: "heat",
    0x40: "heat",
    0x80: "the power brake",
}


class _GpuSample(NamedTuple):
    clock_mhz: int
    temperature_c: int
    power_w: float
    reasons: int


class GpuHealth:
    """It reads nothing on other devices. An NVML call can take milliseconds, so the training thread makes none."""

    def __init__(self, device: "torch.device") -> None:
        self._device = device
        self._samples: deque[_GpuSample] = deque(maxlen=_MAX_SAMPLES)
        self._limits: dict[str, float] = {}
        self._stop = threading.Event()

    def __enter__(self) -> Self:
        if self._device.type == "cuda":
            import torch

            # NVML numbers the GPUs differently, and ignores CUDA_VISIBLE_DEVICES.
            uuid = f"GPU-{torch.cuda.get_device_properties(self._device).uuid}"
            threading.Thread(target=self._watch, args=(uuid,), name="nvml", daemon=True).start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._stop.set()

    def take(self) -> dict[str, Any] | None:
        """A summary of the samples since the last call."""
        if not (samples := [self._samples.popleft() for _ in range(len(self._samples))]):
            return None
        clocks, temperatures, powers, reasons = zip(*samples, strict=True)
        throttles = (name for bit, name in _THROTTLE_REASONS.items() if any(each & bit for each in reasons))
        return {
            "clock_mhz": statistics.median_low(clocks),
            "temperature_c": max(temperatures),
            "power_w": round(statistics.mean(powers)),
            "throttled_by": list(dict.fromkeys(throttles)),
            **self._limits,
        }

    def _watch(self, uuid: str) -> None:
        try:
            import pynvml as nvml
        except ImportError:
            log.info("Straggler reports will not quote the GPU's clocks. Install lockstep-harness[nvml] for that.")
            return
        try:
            nvml.nvmlInit()
            gpu = nvml.nvmlDeviceGetHandleByUUID(uuid)
            self._limits = {
                "max_clock_mhz": nvml.nvmlDeviceGetMaxClockInfo(gpu, nvml.NVML_CLOCK_SM),
                "power_limit_w": round(nvml.nvmlDeviceGetEnforcedPowerLimit(gpu) / 1000),
            }
            while not self._stop.wait(_POLL_SECONDS):
                sample = _GpuSample(
                    nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_SM),
                    nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU),
                    nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
                    nvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu),  # the name that older drivers know too
                )
                self._samples.append(sample)
            nvml.nvmlShutdown()
        except nvml.NVMLError as error:  # as for a MIG slice
            log.info("Straggler reports will not quote the GPU's clocks, since NVML failed: %s", error)


def describe_gpu(rank: int, gpus: Sequence[Mapping[str, Any] | None]) -> str | None:
    if not (own := gpus[rank]):
        return None
    peers = [each["clock_mhz"] for other, each in enumerate(gpus) if each and other != rank]
    compared = f" (its peers at {statistics.median_low(peers):,})" if peers else ""
    throttled = f"throttled by {' and '.join(own['throttled_by'])}" if own["throttled_by"] else "not throttled"
    return (
        f"Its GPU ran at {own['clock_mhz']:,} of {own['max_clock_mhz']:,} MHz{compared}, "
        f"up to {own['temperature_c']} °C and {own['power_w']} of {own['power_limit_w']} W, {throttled}."
    )
