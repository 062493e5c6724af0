"""Generates replies through OpenAI-compatible servers, such as vLLM and SGLang."""

import json
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from queue import SimpleQueue
from typing import Any

import httpx

from harness.data.text.messages import read_messages
from harness.data.text.records import BrokenRecord
from harness.data.text.template import with_arguments_as_text
from harness.errors import UserError
from harness.generation.completions import sampling_options
from harness.generation.connection import KEY_VARIABLE, Connection, server_url
from harness.generation.prompts import Conversation, Reply

_RETRYABLE_STATUSES = {408, 429, 500, 502, 503, 504}
_BAD_REQUEST_STATUSES = {400, 413, 422}
_FIRST_WAIT_SECONDS, _MAX_WAIT_SECONDS, _MAX_ASKED_SECONDS = 1.0, 30.0, 600.0
_TEST_REQUEST = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
_INTERNAL_KEYS = ("weight", "cut_off")

_ReplyAndTokens = tuple[Reply, int]  # with its number of tokens


@dataclass(frozen=True)
class ServerOptions:
    urls: Sequence[str]
    model: str  # the model's name on the servers
    concurrency: int  # requests at a time, over all servers
    retries: int
    timeout: float


class _PromptError(Exception):
    """A failure that the prompt may have caused."""


class _RetryableError(_PromptError):
    """One that may also be transient."""

    def __init__(self, problem: str, asked_wait: float = 0.0) -> None:
        super().__init__(problem)
        self.asked_wait = asked_wait


def endpoint(url: str) -> str:
    parts = server_url(url)
    path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
    return str(parts.copy_with(path=f"{path}/chat/completions"))


class ServerGenerator:
    def __init__(self, servers: ServerOptions, template_args: dict[str, Any], *, temperature: float, seed: int) -> None:
        self._servers, self._seed = servers, seed
        self._endpoints = [endpoint(url) for url in servers.urls]
        self._options: dict[str, Any] = {"model": servers.model, **sampling_options(temperature)}
        if template_args:
            self._options["chat_template_kwargs"] = template_args
        self._client = Connection(servers.timeout)
        self._failed_last = dict.fromkeys(self._endpoints, False)
        self._finished = threading.Event()

    def answer(self, conversations: Iterable[Conversation], count: Callable[[int], None]) -> Iterator[Conversation]:
        """Yields each conversation when it is complete or has failed. Only the HTTP requests run in other threads."""
        results: SimpleQueue[tuple[Conversation, _ReplyAndTokens | Exception]] = SimpleQueue()

        def ask(conversation: Conversation) -> None:
            try:
                results.put((conversation, self._reply(conversation)))
            except Exception as error:  # raised again below, in the main thread
                results.put((conversation, error))

        def start(conversation: Conversation | None) -> bool:
            if conversation:  # a daemon, so that Ctrl-C does not wait for a slow server
                threading.Thread(target=ask, args=[conversation], daemon=True).start()
            return conversation is not None

        waiting = iter(conversations)
        in_flight = sum(start(next(waiting, None)) for _ in range(self._servers.concurrency))
        try:
            while in_flight:
                conversation, result = results.get()
                if isinstance(result, _PromptError):
                    conversation.fail(str(result))
                elif isinstance(result, Exception):
                    raise result
                else:
                    count(result[1])
                    conversation.add(result[0])
                in_flight -= not start(conversation if conversation.max_tokens else next(waiting, None))
                if not conversation.max_tokens:
                    yield conversation
        finally:
            self._finished.set()

    def _reply(self, conversation: Conversation) -> _ReplyAndTokens:
        body, tries = self._body(conversation), self._servers.retries + 1
        for attempt in range(tries):
            # Retries visit every server; first tries avoid those whose last request failed.
            healthy = [url for url in self._endpoints if not self._failed_last[url]]
            choices = healthy if healthy and not attempt else self._endpoints
            url = choices[(conversation.prompt.index + attempt) % len(choices)]
            try:
                reply = self._post(url, body, conversation.prompt.location)
            except _PromptError as error:
                problem = f"{url}: {error}"
                if not isinstance(error, _RetryableError):
                    break
                self._failed_last[url] = True
                wait = min(_FIRST_WAIT_SECONDS * 2 ** min(attempt, 16), _MAX_WAIT_SECONDS)
                if attempt + 1 == tries or self._finished.wait(max(wait, error.asked_wait)):
                    break
            else:
                self._failed_last[url] = False
                return reply
        if not self._finished.is_set() and any(map(self._is_working, self._endpoints)):
            raise _PromptError(problem)
        raise UserError(
            f"No answer to {conversation.prompt.location} in {attempt + 1} {'tries' if attempt else 'try'}, nor to a "
            f"short test request. {problem}. Check the server, then repeat the command to resume."
        )

    def _is_working(self, url: str) -> bool:
        """Tells a bad prompt from a server that fails on every request."""
        try:
            self._post(url, json.dumps(self._options | _TEST_REQUEST, default=str).encode(), "a short test request")
        except _PromptError:
            return False
        return True

    def _body(self, conversation: Conversation) -> bytes:
        body = {
            **self._options,
            "messages": [_for_the_api(message) for message in conversation.chat.messages],
            "max_tokens": conversation.max_tokens,
            "seed": int(conversation.rng(self._seed).integers(2**31)),
            **({"tools": conversation.chat.tools} if conversation.chat.tools else {}),
        }
        return json.dumps(body, default=str).encode()

    def _post(self, url: str, body: bytes, location: str) -> _ReplyAndTokens:
        try:
            response = self._client.post(url, content=body)
        except httpx.RequestError as error:
            raise _RetryableError(self._client.quoted(str(error) or type(error).__name__)) from None
        if (status := response.status_code) in _RETRYABLE_STATUSES:
            raise _RetryableError(f"status {status}", _asked_wait(response.headers.get("Retry-After", "")))
        if not response.is_success:
            problem = f"status {status}: {self._client.quoted(response.text)}"
            if status in _BAD_REQUEST_STATUSES:
                raise _PromptError(problem + _advice(response.text))
            hint = f"${KEY_VARIABLE}" if status in (401, 403) else "--server and --server-model"
            raise UserError(f"{url} refused {location} with {problem}. Check {hint}.")
        try:
            return _read_reply(response.json())
        except BrokenRecord as problem:  # such as a tool call that the length limit cut; the seed would repeat it
            raise _PromptError(f"the reply cannot be used: {self._client.quoted(str(problem))}") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise _RetryableError("the response is not a chat completion") from None


def _asked_wait(retry_after: str) -> float:
    """The header holds seconds or a date."""
    if date := parsedate_tz(retry_after):
        return min(mktime_tz(date) - time.time(), _MAX_ASKED_SECONDS)
    return min(float(retry_after), _MAX_ASKED_SECONDS) if retry_after.replace(".", "", 1).isdecimal() else 0.0


def _advice(refusal: str) -> str:
    if "enable-auto-tool-choice" in refusal:
        return ". For prompts with tools, start vLLM with --enable-auto-tool-choice and a --tool-call-parser"
    return ". Keep data.max_length within the server's limit" if "context" in refusal else ""


def _for_the_api(message: dict[str, Any]) -> dict[str, Any]:
    """Templates take a call's arguments as an object, and the API takes them as JSON text."""
    message = {key: value for key, value in message.items() if key not in _INTERNAL_KEYS}
    if calls := message.get("tool_calls"):
        numbered = ({"id": f"call{number:05}", **call} for number, call in enumerate(calls))
        message["tool_calls"] = list(map(with_arguments_as_text, numbered))
    return message


def _read_reply(response: dict[str, Any]) -> _ReplyAndTokens:
    choice = response["choices"][0]
    if choice["finish_reason"] in ("abort", "error"):
        raise _RetryableError("the server aborted the request")
    sent = choice["message"]
    kept = {"content": sent["content"], "tool_calls": sent.get("tool_calls")}
    kept["reasoning_content"] = sent.get("reasoning_content") or sent.get("reasoning")
    (message,) = read_messages({"role": "assistant", **kept}, "message")
    tokens = int((response.get("usage") or {}).get("completion_tokens") or 0)
    return Reply(message, cut_off=choice["finish_reason"] not in ("stop", "tool_calls")), tokens
