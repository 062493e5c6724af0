"""Asks vLLM servers for hidden states, which they write to a shared folder, and for greedy answers."""

import fcntl
import itertools
import logging
import os
import secrets
import ssl
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import httpx
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from harness.errors import UserError
from harness.generation.server import KEY_VARIABLE
from harness.models.target_config import TargetConfig

log = logging.getLogger(__name__)

T = TypeVar("T")

_RETRYABLE_STATUSES = {408, 429, 500, 502, 503, 504}
_FIRST_WAIT_SECONDS, _MAX_WAIT_SECONDS = 1.0, 30.0
# While another works, a server that failed is avoided for this long, or for this many times what the failure took.
_AVOIDED_SECONDS, _AVOIDED_FACTOR = 30.0, 10
_LOCK_VISIBLE_SECONDS = 10.0  # it is made before the reply, but a network file system may show it late
_ABANDONED_SECONDS = 600.0  # for which the file of a failed request may still turn up


class FailedRequestError(Exception):
    """A failure that another try, or another server, may not have."""


@dataclass(eq=False)
class VllmServer:
    url: str
    model: str = ""  # its name there
    max_length: int | None = None
    folder: Path | None = None  # of its files
    columns: list[int] | None = None  # where its files have the wanted states; None until it has been checked
    states_per_token: int = 0
    avoided_until: float = 0.0


class VllmClient:
    """Any thread may use it."""

    def __init__(self, config: TargetConfig, hidden_size: int, advice: str, first: int = 0) -> None:
        """`advice` says how to start a server. `first` is the one to begin with, which spreads the ranks' load."""
        self.servers = [VllmServer(url) for url in config.urls]
        self._config, self._hidden_size, self._advice = config, hidden_size, advice
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"${KEY_VARIABLE} has non-ASCII or unprintable characters. Set it again.")
        self._http = httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=config.timeout,
            verify=ssl.create_default_context(),  # the system's certificates, which may include a private CA
            # No keep-alive: a server that closes an idle connection would cost the next request a retry.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )
        self._turns, self._closed = itertools.count(first), threading.Event()
        self._abandoned: dict[tuple[VllmServer, str], float] = {}  # requests, with the times at which they failed
        self._swept_at = 0.0

    def retrying(self, request: Callable[[VllmServer], T], only: VllmServer | None = None) -> T:
        servers, tries = [only] if only else self.servers, self._config.retries + 1
        turn, failures, problems = next(self._turns), Counter[VllmServer](), dict[VllmServer, str]()
        for attempt in range(max(tries, len(servers))):
            least_tried = [each for each in servers if failures[each] == min(map(failures.__getitem__, servers))]
            choices = [each for each in least_tried if each.avoided_until <= time.monotonic()] or least_tried
            server = choices[turn % len(choices)]
            wait = min(_FIRST_WAIT_SECONDS * 2 ** min(attempt - 1, 16), _MAX_WAIT_SECONDS)
            if self._closed.wait(wait if failures[server] else 0):
                break
            started = time.monotonic()
            try:
                result = request(server)
            except FailedRequestError as error:
                now = time.monotonic()
                is_new = server.avoided_until <= now and not only
                log.log(
                    logging.WARNING if is_new else logging.INFO,
                    "A request to %s failed: %s.",
                    server.url,
                    error,
                )
                server.avoided_until = now + max(_AVOIDED_SECONDS, _AVOIDED_FACTOR * (now - started))
                server.columns = None  # it may come back with other arguments
                failures[server], problems[server] = failures[server] + 1, str(error)
            else:
                server.avoided_until = 0.0
                return result
        causes = "; ".join(f"{server.url}: {problem}" for server, problem in problems.items())
        raise UserError(f"No server of target.url answered within target.retries={tries - 1}. {causes}. {self._advice}")

    def describe(self, server: VllmServer) -> None:
        with _reading_reply():
            (model, *_) = self._call(server, "GET", "models")["data"]
            server.model, server.max_length = str(model["id"]), model.get("max_model_len")

    def states(self, server: VllmServer, ids: list[int]) -> Tensor:
        """[tokens, the server's states, hidden]"""
        with self._completion(server, ids, max_tokens=1) as (_, path):
            try:
                stored = load_file(path)
                states, tokens = stored["hidden_states"].clone(), stored["token_ids"].tolist()
            except (OSError, SafetensorError, KeyError) as error:
                raise FailedRequestError(f"its file cannot be read ({error!r})") from None
        if tokens != ids:
            raise FailedRequestError("its file is for other tokens")
        if not states.is_floating_point() or states.itemsize == 1:
            raise FailedRequestError(f"its states are in {states.dtype}")
        if states.ndim != 3 or (len(states), states.shape[2]) != (len(ids), self._hidden_size):
            raise FailedRequestError(
                f"its states are {list(states.shape)}, not [{len(ids)}, layers, {self._hidden_size}]"
            )
        if not states.isfinite().all():
            raise FailedRequestError("its states are not finite")
        return states

    def answer(self, server: VllmServer, ids: list[int], limit: int, stops: Collection[int]) -> list[int]:
        """Greedy, and with the stop token that ended it, if any."""
        # A server would take the penalty from the model's generation_config.json.
        options = {"stop_token_ids": sorted(stops), "ignore_eos": True, "repetition_penalty": 1.0}
        with self._completion(server, ids, max_tokens=limit, **options) as (choice, _), _reading_reply():
            tokens = [int(token) for token in choice["token_ids"]]
            if choice["finish_reason"] not in ("stop", "length") or not 0 < len(tokens) <= limit:
                raise FailedRequestError("it aborted an answer")
        return tokens

    def close(self) -> None:
        """Ends the retries. A request that is under way still deletes its files."""
        self._closed.set()
        self._sweep()

    @contextmanager
    def _completion(self, server: VllmServer, ids: list[int], **options: Any) -> Iterator[tuple[dict[str, Any], Path]]:
        """The reply's choice, and its file once that is written. Every completion leaves one, which this deletes."""
        name = f"lockstep-{secrets.token_hex(12)}"
        body = {"model": server.model, "prompt": ids, "temperature": 0, "return_token_ids": True, "request_id": name}
        try:
            with ExitStack() as cleanup:
                reply = self._call(server, "POST", "completions", body | options)
                with _reading_reply():
                    path = self._file_of(server, reply, name)
                    cleanup.callback(_delete, [path, _lock_of(path)])
                    if (choice := reply["choices"][0])["prompt_token_ids"] != ids:
                        raise FailedRequestError("its reply is for other tokens")
                self._wait_for(path)
                yield choice, path
        except FailedRequestError:
            self._abandoned[server, name] = time.monotonic()
            raise
        finally:
            if self._abandoned and time.monotonic() - self._swept_at > _FIRST_WAIT_SECONDS:
                self._sweep()

    def _call(self, server: VllmServer, method: str, route: str, body: dict[str, Any] | None = None) -> Any:
        try:
            response = self._http.request(method, f"{server.url}/v1/{route}", json=body)
        except httpx.TimeoutException:
            raise FailedRequestError(f"no reply within target.timeout={self._config.timeout:g}") from None
        except httpx.RequestError as error:
            raise FailedRequestError(self._quoted(str(error) or type(error).__name__)) from None
        if (status := response.status_code) in _RETRYABLE_STATUSES:
            raise FailedRequestError(f"status {status}")
        if not response.is_success:
            advice = f"Check ${KEY_VARIABLE}." if status in (401, 403) else self._advice
            raise UserError(
                f"target.url={server.url} answered with status {status}: {self._quoted(response.text)}. {advice}"
            )
        with _reading_reply():
            return response.json()

    def _file_of(self, server: VllmServer, reply: dict[str, Any], request: str) -> Path:
        path = Path((reply.get("kv_transfer_params") or {}).get("hidden_states_path", ""))
        if request not in path.name:  # so that nothing but this request's file is ever deleted
            raise UserError(f"target.url={server.url} names no file of hidden states for a request. {self._advice}")
        if not path.is_absolute() or not os.access(path.parent, os.R_OK | os.W_OK):
            raise UserError(
                f"target.url={server.url} writes to {path.parent}, which this machine cannot both read and write. Its "
                f"shared_storage_path must be an absolute path, to the same folder on every machine. {self._advice}"
            )
        server.folder = path.parent
        return path

    def _wait_for(self, path: Path) -> None:
        """The server holds the lock until it has written the file. This polls, since `flock` has no timeout."""
        started, pause, timeout = time.monotonic(), 0.0005, self._config.timeout
        while True:
            try:
                with _lock_of(path).open("rb") as lock:
                    return fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except FileNotFoundError:
                limit, problem = min(timeout, _LOCK_VISIBLE_SECONDS), f"its lock did not appear in {path.parent}"
            except BlockingIOError:
                limit, problem = timeout, f"its file was not written within target.timeout={timeout:g}"
            except OSError as error:
                raise FailedRequestError(f"its file cannot be locked ({error})") from None
            if time.monotonic() - started > limit:
                raise FailedRequestError(problem)
            time.sleep(pause := min(2 * pause, 0.05))

    def _sweep(self) -> None:
        """Deletes what a server wrote for a request after we had given it up."""
        self._swept_at = time.monotonic()
        for (server, name), failed_at in self._abandoned.copy().items():
            if server.folder:
                _delete(list(server.folder.glob(f"*{name}*")))
            if self._swept_at - failed_at > _ABANDONED_SECONDS:
                self._abandoned.pop((server, name), None)

    def _quoted(self, text: str) -> str:
        return repr((text.replace(self._key, "KEY") if self._key else text)[:300])


@contextmanager
def _reading_reply() -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError):
        raise FailedRequestError("its reply is not one of vLLM's") from None


def _lock_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.lock")


def _delete(paths: list[Path]) -> None:
    for path in paths:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise UserError(
                f"{path} cannot be deleted ({error.strerror}), so the states of target=vllm would fill the disk. "
                "Run the server as this user, or give it another shared_storage_path."
            ) from error
