"""Generates replies through OpenAI-compatible servers, such as vLLM and SGLang."""

import json
import os
import ssl
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import httpx

from harness.data.text.messages import read_messages
from harness.data.text.records import BrokenRecord
from harness.data.text.template import with_arguments_as_text
from harness.errors import UserError
from harness.generation.prompts import Conversation, Reply

KEY_VARIABLE = "OPENAI_API_KEY"
_RETRYABLE_STATUSES = {408, 429, 500, 502, 503, 504}
_FIRST_WAIT_SECONDS, _MAX_WAIT_SECONDS = 1.0, 30.0
_INTERNAL_KEYS = ("weight", "cut_off")

_ReplyAndTokens = tuple[Reply, int]  # with its number of tokens


@dataclass(frozen=True)
class ServerOptions:
    urls: Sequence[str]
    model: str  # the model's name on the servers
    concurrency: int  # requests at a time, over all servers
    retries: int
    timeout: float


class _RetryableError(Exception):
    """A transient failure."""


def endpoint(url: str) -> str:
    try:
        parts = httpx.URL(url)
        usable = parts.scheme in ("http", "https") and parts.host and parts.port != 0 and not parts.query
    except httpx.InvalidURL:
        usable = False
    if not usable or "@" in url or not url.isascii():
        raise UserError(f"--server must look like http://HOST:PORT/v1, with any key in ${KEY_VARIABLE}.")
    path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
    return str(parts.copy_with(path=f"{path}/chat/completions", fragment=None))


class ServerGenerator:
    def __init__(self, servers: ServerOptions, template_args: dict[str, Any], *, temperature: float, seed: int) -> None:
        self._servers, self._seed = servers, seed
        self._endpoints = [endpoint(url) for url in servers.urls]
        self._options: dict[str, Any] = {"model": servers.model, "temperature": temperature, "top_p": 1.0}
        if template_args:
            self._options["chat_template_kwargs"] = template_args
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"${KEY_VARIABLE} has non-ASCII or unprintable characters. Set it again.")
        authorization = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._client = httpx.Client(
            headers={"Content-Type": "application/json", **authorization},
            timeout=servers.timeout,
            verify=ssl.create_default_context(),  # the system's certificates, which may include a private CA
            follow_redirects=False,  # a redirect would take the key to a host that the user did not name
            # No keep-alive: a server that closes an idle connection would cost the next request a retry.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )
        self._failed_last = dict.fromkeys(self._endpoints, False)
        self._finished = threading.Event()

    def answer(self, conversations: Iterable[Conversation], count: Callable[[int], None]) -> Iterator[Conversation]:
        """Yields each conversation when it is complete. Only the HTTP requests run in other threads."""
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
                if isinstance(result, Exception):
                    raise result
                reply, tokens = result
                count(tokens)
                conversation.add(reply)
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
            except _RetryableError as error:
                self._failed_last[url], problem = True, f"{url}: {error}"
                wait = min(_FIRST_WAIT_SECONDS * 2 ** min(attempt, 16), _MAX_WAIT_SECONDS)
                if attempt + 1 == tries or self._finished.wait(wait):
                    break
            else:
                self._failed_last[url] = False
                return reply
        raise UserError(
            f"No answer to {conversation.prompt.location} in {tries} tries; the last was {problem}. "
            "Check the server, then repeat the command to resume."
        )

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
            raise _RetryableError(self._quoted(str(error) or type(error).__name__)) from None
        if (status := response.status_code) in _RETRYABLE_STATUSES:
            raise _RetryableError(f"status {status}")
        if not response.is_success:
            hints = dict.fromkeys((401, 403), f"Check ${KEY_VARIABLE}.") | {404: "Check --server and --server-model."}
            hint = hints.get(status, "Check --server, and that data.max_length is within its limit.")
            raise UserError(f"{url} refused {location} with status {status}: {self._quoted(response.text)}. {hint}")
        try:
            return _read_reply(response.json())
        except (ValueError, LookupError, TypeError, AttributeError):
            raise _RetryableError("the response is not a chat completion") from None

    def _quoted(self, text: str) -> str:
        """Shorten and quote a server's text, masking the API key in case the server echoed it."""
        return repr((text.replace(self._key, "KEY") if self._key else text)[:300])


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
    try:
        (message,) = read_messages({"role": "assistant", **kept}, "message")
    except BrokenRecord as problem:
        raise _RetryableError(str(problem)) from None
    tokens = int((response.get("usage") or {}).get("completion_tokens") or 0)
    return Reply(message, cut_off=choice["finish_reason"] not in ("stop", "tool_calls")), tokens
