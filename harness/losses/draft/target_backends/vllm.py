"""`target=vllm`: running servers compute the states, and a rank applies only the final norm and the output layer."""

import weakref
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from harness.data.batch import TextBatch
from harness.errors import UserError
from harness.losses.config import BuildContext
from harness.losses.draft.target_backends.base import Answerer, WantedStates
from harness.losses.draft.target_backends.embeddings_only import EmbeddingsOnly
from harness.losses.draft.target_backends.prefetcher import StatePrefetcher
from harness.losses.draft.target_backends.vllm_check import PROBE_TEXT, StateCheck, serve_advice
from harness.losses.draft.target_backends.vllm_client import FailedRequestError, VllmClient, VllmServer
from harness.models.layer_by_layer import LayerTrace, trace_layers
from harness.trace import scope

_PROBE_TOKENS = 24
_INSTEAD = "target=vllm cannot use it, so try target=sharded."


class VllmBackend(EmbeddingsOnly):
    is_remote = True

    def __init__(self, context: BuildContext, wanted: WantedStates) -> None:
        source, config, world, longest = context.source, context.target, context.world, context.splits.longest
        hidden, layers = source.config.hidden_size, source.config.num_hidden_layers
        states = [*(layer + 1 for layer in wanted.layer_ids), *[layers] * wanted.last]
        advice = serve_advice(source, states, longest, context.cache_root / "vllm-states")
        if not config.urls:
            raise UserError(f"target=vllm needs target.url=http://HOST:PORT. {advice}")
        self._client = client = VllmClient(config, hidden, advice, first=world.dp_rank)
        probe = source.tokenizer(PROBE_TEXT)["input_ids"][: min(_PROBE_TOKENS, longest)]

        # Every rank asks, since each must see the files. It comes first, since the trace reads the whole model.
        replies = [client.retrying(partial(_probe, client, probe), only=server) for server in client.servers]
        for server in client.servers:
            if server.max_length and server.max_length <= longest:
                raise UserError(
                    f"target.url={server.url} has --max-model-len {server.max_length}, but an example has {longest} "
                    f"tokens, and vLLM wants room for one more. Raise it, or lower data.max_length. {advice}"
                )
        trace = _shared_trace(context, probe, needs_norm=wanted.last)
        check = StateCheck(trace.states, states, config.tolerance, source.setting, advice)
        for server, reply in zip(client.servers, replies, strict=True):
            _accept(server, reply, check)

        super().__init__(context, wanted, trace)
        self._norm = self.model.model.get_submodule(trace.final_norm) if wanted.last else None
        self._servers, self._concurrency = _CheckedServers(client, check, probe), config.concurrency
        row = torch.zeros(wanted.number * hidden, dtype=context.dtype)
        budget = config.prefetch_gb * 1e9
        self._prefetcher = StatePrefetcher(self._servers.states, row, world.device, config.concurrency, budget)
        weakref.finalize(self, _close, client, self._prefetcher)  # also when the process ends

    def expect(self, batch: TextBatch, *, training: bool) -> None:
        self._prefetcher.expect(batch, training=training)

    def forget(self, batch: TextBatch) -> None:
        self._prefetcher.forget(batch)

    def run(self, batch: TextBatch) -> Tensor:
        with scope("data"):  # so that a slow server is not taken for a slow device
            states = self._prefetcher.take(batch)
        states = states.to(self._device, non_blocking=True)
        if self._norm is not None:  # vLLM's last state comes before it
            last = states[None, :, -self.head.weight.shape[1] :]
            last.copy_(self.model.logit_rule.scale * self._norm(last))
        return states

    def answerer(self, context: BuildContext, hint: str) -> Answerer:
        return partial(self._answers, context.stop_tokens(self.model.model))

    def _answers(self, stops: Collection[int], prompts: Sequence[list[int]], limits: Sequence[int]) -> list[list[int]]:
        threads = ThreadPoolExecutor(self._concurrency)
        try:
            return list(threads.map(partial(self._servers.answer, stops=stops), prompts, limits))
        except BaseException:
            self._client.close()  # the process joins these threads before it ends
            raise
        finally:
            threads.shutdown(wait=False)


class _CheckedServers:
    """A server that has failed passes the start-up check again before it is used."""

    def __init__(self, client: VllmClient, check: StateCheck, probe: list[int]) -> None:
        self._client, self._check, self._probe = client, check, probe

    def states(self, ids: list[int]) -> Tensor:
        def request(server: VllmServer) -> Tensor:
            columns, states = self._columns(server), self._client.states(server, ids)
            if states.shape[1] != server.states_per_token:
                raise FailedRequestError(f"it returns {states.shape[1]} states a token, not {server.states_per_token}")
            return states[:, columns].flatten(1)

        return self._client.retrying(request)

    def answer(self, ids: list[int], limit: int, stops: Collection[int]) -> list[int]:
        def request(server: VllmServer) -> list[int]:
            self._columns(server)
            return self._client.answer(server, ids, limit, stops)

        return self._client.retrying(request)

    def _columns(self, server: VllmServer) -> list[int]:
        return server.columns or _accept(server, _probe(self._client, self._probe, server), self._check)


def _probe(client: VllmClient, ids: list[int], server: VllmServer) -> Tensor:
    client.describe(server)
    return client.states(server, ids)


def _accept(server: VllmServer, probed: Tensor, check: StateCheck) -> list[int]:
    columns = check.columns(server.url, probed)
    server.states_per_token, server.columns = probed.shape[1], columns
    return columns


def _shared_trace(context: BuildContext, ids: list[int], *, needs_norm: bool) -> LayerTrace:
    """Rank 0 reads the model for all."""
    source, world = context.source, context.world
    own = trace_layers(source, ids, _INSTEAD) if world.is_main else None
    world.barrier("running the target layer by layer")
    trace = world.broadcast(own)
    assert trace is not None
    if needs_norm and trace.final_norm is None:
        raise UserError(f"{source.setting} has more than a norm between its last layer and its logits. {_INSTEAD}")
    return trace


def _close(client: VllmClient, prefetcher: StatePrefetcher) -> None:
    client.close()
    prefetcher.close()
