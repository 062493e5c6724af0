"""Completes token ids on a vLLM, SGLang or llama.cpp server, with the time taken and the rounds of speculation."""

import json
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import httpx

from harness.errors import UserError
from harness.generation.connection import KEY_VARIABLE, Connection, server_url

Json = dict[str, Any]

_TIMEOUT_SECONDS = 600
_COUNTER = re.compile(r"^(?:vllm|llamacpp):spec_decode_num_(drafts|accepted_tokens)_total(?:\{.*\})? (\S+)", re.M)


@dataclass(frozen=True)
class CompletionRequest:
    prompt: list[int]
    max_new_tokens: int
    temperature: float
    seed: int
    stop_tokens: frozenset[int]


@dataclass(frozen=True)
class TimedCompletion:
    tokens: list[int]
    timed_tokens: int  # those after the first, which the prefill gives
    seconds: float  # that they took
    rounds: int  # of speculation; 0 if there was none


class _Endpoint:
    def __init__(self, url: str, flag: str) -> None:
        parts = server_url(url, flag)
        self._root = str(parts.copy_with(path=parts.path.rstrip("/").removesuffix("/v1"))).rstrip("/")
        self.label, self._client = f"{flag} {self._root}", Connection(_TIMEOUT_SECONDS)

    @contextmanager
    def open(self, path: str, body: Json | None = None, absent: tuple[int, ...] = ()) -> Iterator[httpx.Response]:
        """Also reports what goes wrong while the caller reads the response. The statuses of `absent` are no error."""
        quoted = self._client.quoted
        try:
            with self._client.stream("POST" if body else "GET", self._root + path, json=body) as response:
                if not response.is_success and (status := response.status_code) not in absent:
                    hint = f"${KEY_VARIABLE}" if status in (401, 403) else "its model and its context length"
                    text = quoted(response.read().decode(errors="replace"))
                    raise UserError(f"{self.label} refused {path} with status {status}: {text}. Check {hint}.")
                yield response
        except httpx.RequestError as error:
            raise UserError(
                f"{self.label} did not answer {path}: {quoted(str(error) or type(error).__name__)}. Check that it runs."
            ) from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise UserError(
                f"The answer of {self.label} to {path} cannot be read: {quoted(f'{type(error).__name__}: {error}')}. "
                "Name a recent vLLM, SGLang or llama.cpp server, and check its log."
            ) from None


class CompletionServer(ABC):
    name: ClassVar[str]

    def __init__(self, endpoint: _Endpoint, model: str) -> None:
        self._endpoint, self.label, self.model = endpoint, endpoint.label, model

    @abstractmethod
    def complete(self, request: CompletionRequest) -> TimedCompletion:
        """Samples from the whole distribution, whatever the server's defaults."""

    def _stream(self, path: str, body: Json, update: Callable[[list[int], Json], None]) -> tuple[list[int], int, float]:
        """`update` adds one event to the tokens. The clock starts when the first of them arrive."""
        tokens: list[int] = []
        arrivals: dict[int, float] = {}  # by the number of tokens so far
        with self._endpoint.open(path, {**body, "stream": True}) as response:
            for line in response.iter_lines():
                if line.startswith("data:") and (data := line.removeprefix("data:").strip()) != "[DONE]":
                    if "error" in (event := json.loads(data)):
                        raise ValueError(event["error"])
                    update(tokens, event)
                    arrivals.setdefault(len(tokens), time.perf_counter())
            if not tokens:
                raise ValueError("it holds no token")
        first = min(filter(None, arrivals))
        return tokens, len(tokens) - first, arrivals[len(tokens)] - arrivals[first]

    def _counters(self) -> tuple[int, int]:
        """Verified drafts and accepted tokens since the server started; zeros if it does not publish them."""
        with self._endpoint.open("/metrics", absent=(404, 501)) as response:
            found = _COUNTER.findall(response.read().decode())
            drafts, accepted = (
                round(sum(float(value) for name, value in found if name == wanted))
                for wanted in ("drafts", "accepted_tokens")
            )
        return drafts, accepted

    def _rounds(self, tokens: list[int], drafts: int, accepted: int) -> int:
        """`drafts` leaves out rounds without proposals, and `accepted` includes tokens after the answer's end."""
        if drafts > len(tokens) + 1:  # a server may begin a round or two before it sees that the answer has ended
            raise UserError(f"{self.label} is serving other requests too, which its counters include. Use an idle one.")
        return max(drafts, len(tokens) - 1 - accepted, 1) if len(tokens) > 1 else 0


class Vllm(CompletionServer):
    name = "vLLM"

    def complete(self, request: CompletionRequest) -> TimedCompletion:
        body = {"model": self.model, "prompt": request.prompt, "max_tokens": request.max_new_tokens}
        body |= {**sampling_options(request.temperature), "seed": request.seed, "return_token_ids": True}
        body["stop_token_ids"] = sorted(request.stop_tokens)

        def update(tokens: list[int], event: Json) -> None:
            tokens += [token for choice in event["choices"] for token in choice["token_ids"] or ()]

        before = self._counters()
        tokens, timed, seconds = self._stream("/v1/completions", body, update)
        drafts, accepted = (now - earlier for now, earlier in zip(self._counters(), before, strict=True))
        return TimedCompletion(tokens, timed, seconds, self._rounds(tokens, drafts, accepted) if drafts else 0)


class Sglang(CompletionServer):
    name = "SGLang"

    def complete(self, request: CompletionRequest) -> TimedCompletion:
        options = {**sampling_options(request.temperature), "max_new_tokens": request.max_new_tokens}
        options |= {"sampling_seed": request.seed, "stop_token_ids": sorted(request.stop_tokens)}
        facts: Json = {}

        def update(tokens: list[int], event: Json) -> None:
            facts.update(event["meta_info"])
            ids = event["output_ids"]  # all so far, or only the new ones with --incremental-streaming-output
            tokens[max(0, facts["completion_tokens"] - len(ids)) :] = ids

        streamed = self._stream("/generate", {"input_ids": request.prompt, "sampling_params": options}, update)
        return TimedCompletion(*streamed, facts.get("spec_verify_ct", 0))


class LlamaCpp(CompletionServer):
    name = "llama.cpp"

    def complete(self, request: CompletionRequest) -> TimedCompletion:
        """Timed by the server, since its stream leaves out tokens that end inside a character."""
        body = {"prompt": request.prompt, "n_predict": request.max_new_tokens, "seed": request.seed}
        body |= {**sampling_options(request.temperature), "repeat_penalty": 1.0}
        body |= {"return_tokens": True, "cache_prompt": False}
        before, _ = self._counters()
        with self._endpoint.open("/completion", body) as response:
            reply = json.loads(response.read())
            tokens, timings = reply["tokens"], reply["timings"]
            seconds, accepted = timings["predicted_ms"] / 1000, timings.get("draft_n_accepted")
        rounds = 0 if accepted is None else self._rounds(tokens, self._counters()[0] - before, accepted)
        return TimedCompletion(tokens, len(tokens) - 1, seconds, rounds)


def sampling_options(temperature: float) -> Json:
    """With neutral values for what a server would otherwise take from the model's generation config."""
    return {"temperature": temperature, "top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}


def connect(url: str, flag: str) -> CompletionServer:
    """Each of the three names itself as the owner of its model."""
    endpoint = _Endpoint(url, flag)
    kinds: dict[str, Callable[..., CompletionServer]] = {"vllm": Vllm, "sglang": Sglang, "llamacpp": LlamaCpp}
    with endpoint.open("/v1/models") as response:
        model = json.loads(response.read())["data"][0]
        if (kind := kinds.get(model.get("owned_by"))) is None:
            raise UserError(f"{endpoint.label} is not vLLM, SGLang or llama.cpp. Name the server itself, not a proxy.")
        return kind(endpoint, model["id"])
