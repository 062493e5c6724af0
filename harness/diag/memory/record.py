"""`memory.jsonl` and `memory_peak.json`: reading them, and the peak in words. Imports no torch."""

from collections.abc import Mapping
from typing import Any

from harness.errors import format_bytes
from harness.io.files import read_json_file
from harness.io.run_folder import DiagDir

FORMAT_VERSION = 1
CATEGORIES = ("weights", "frozen", "gradients", "optimiser", "activations", "other")


def read_peaks(diag: DiagDir) -> dict[int, dict[str, Any]]:
    paths = {rank: folder.memory_peak for rank, folder in diag.ranks().items()}
    return {rank: read_json_file(path, FORMAT_VERSION) for rank, path in paths.items() if path.exists()}


def describe_parts(peak: Mapping[str, Any]) -> str:
    parts = ", ".join(f"{name} {format_bytes(count)}" for name, count in peak["parts"].items() if count)
    return f"{format_bytes(peak['bytes'])} of {format_bytes(peak['capacity'])}: {parts}"
