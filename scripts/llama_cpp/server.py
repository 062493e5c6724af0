"""Runs the commands that `harness export` prints for llama.cpp, with the build of `scripts/llama_cpp/build`."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx

_START_SECONDS = 300
# With the default half-precision caches, rounding would change proposals that are nearly tied.
_EXACT = ["-ctk", "f32", "-ctv", "f32", "-ctkd", "f32", "-ctvd", "f32", "--flash-attn", "off"]
_SMALL = ["-c", "256", "-np", "1", "-t", "1", "--no-warmup", "--fit", "off"]


def convert(build: Path, command: list[str]) -> None:
    environment = {**os.environ, "PYTHONPATH": str(build / "packages")}
    ended = subprocess.run(
        [sys.executable, *command[1:]],
        cwd=build / "source",
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    if ended.returncode:
        raise RuntimeError(f"llama.cpp's converter failed:\n{ended.stderr[-2000:]}")


@contextmanager
def serving(build: Path, command: list[str], log: Path) -> Iterator[httpx.Client]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    program, address = build / "build" / "bin" / command[0], ["--host", "127.0.0.1", "--port", str(port)]
    with (
        log.open("w") as file,
        subprocess.Popen([program, *command[1:], *_EXACT, *_SMALL, *address], stdout=file, stderr=file) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=_START_SECONDS, trust_env=False) as client,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _is_ready(client):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"llama-server did not start:\n{log.read_text(errors='replace')[-2000:]}")
                time.sleep(0.1)
            yield client
        finally:
            process.terminate()


def _is_ready(client: httpx.Client) -> bool:
    try:
        return client.get("/health").is_success
    except httpx.ConnectError:
        return False
