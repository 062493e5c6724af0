"""Lets a CPU build of vLLM write hidden states. Its own connector needs CUDA streams and pinned memory."""

import os
from types import SimpleNamespace

from safetensors.torch import save_file
from vllm.distributed.kv_transfer.kv_connector.v1.example_hidden_states_connector import (
    ExampleHiddenStatesConnector,
    PendingSave,
)


class CpuConnector(ExampleHiddenStatesConnector):
    def _submit_async_write(self, pending: PendingSave) -> None:
        blocks = self._kv_cache[pending.block_ids]  # [blocks, states, block size, hidden]
        states = blocks.transpose(1, 2).flatten(0, 1)[: len(pending.token_ids)]
        save_file({"hidden_states": states.contiguous(), "token_ids": pending.token_ids}, pending.filename)
        os.close(self._lock_fds.pop(pending.req_id))
        self._req_copy_events[pending.req_id] = SimpleNamespace(query=lambda: True)
