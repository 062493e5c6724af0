"""Initial weights with which EAGLE-3 copies from its context, which it is slow to learn from random ones.

A context row pairs the target's state at a token with the embedding of the next token. Its key gets a code of the
former token, decoded from the state by regression. A query gets the same code of the draft's last token, so it finds
where that token occurred before, and the value there leads to the logit of the token that followed.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from harness.data.collators import SingleCollator
from harness.data.examples import Dataset, TextExample
from harness.distributed.tensors import move
from harness.losses.draft.architecture import Architecture, Eagle3Spec
from harness.losses.draft.layers import INITIAL_STD
from harness.losses.draft.target import Target

_ROWS_PER_CHANNEL, _MAX_ROWS = 8, 2**14  # of the target's states: for each unknown of the regression, and in all
_MATCH_LOGIT = 8.0  # the attention score of an exact match
_RIDGE = 0.01


def sample_states(target: Target, train: Dataset[TextExample], shape: Architecture) -> tuple[Tensor, Tensor]:
    """The target's states on the first examples, and their tokens. Every rank must call it, and gets the same."""
    wanted, states, tokens = min(_ROWS_PER_CHANNEL * shape.hidden_size, _MAX_ROWS), list[Tensor](), list[Tensor]()
    for position in range(len(train)):
        batch = move(SingleCollator()([train[position]]), target.output_weight.device)
        states.append(target.features(batch).layer_states)
        tokens.append(batch.input_ids.flatten())
        if sum(map(len, tokens)) >= wanted:
            break
    return torch.cat(states)[:wanted], torch.cat(tokens)[:wanted]


def induction_weights(
    shape: Architecture, features: Tensor, tokens: Tensor, embedding: Tensor, output: Tensor
) -> Iterator[tuple[str, Tensor]]:
    """By name. `features` are the target's states at `tokens`, and `embedding` and `output` its matrices."""
    assert isinstance(shape.head, Eagle3Spec)
    hidden, group = shape.hidden_size, shape.num_heads // shape.num_kv_heads

    def normed(rows: Tensor) -> Tensor:
        return rms_norm(rows.float(), rows.shape[-1:], eps=shape.rms_norm_eps)

    def random(*size: int) -> Tensor:
        return (INITIAL_STD * torch.randn(size)).to(features.device)

    if shape.head.fc_norm:
        features = normed(features.unflatten(1, (-1, hidden))).flatten(1)
    elif shape.head.norm_before_fc:
        features = normed(features)
    # An early layer identifies the token best, but its states are far smaller than a late one's.
    gain = (features.float().square().mean(0) + shape.rms_norm_eps**2).rsqrt()
    fc = random(hidden, len(gain))
    states = normed((features * gain) @ fc.T)
    if shape.head.fc_norm:
        yield from ((f"fc_norm.{tap}.weight", part) for tap, part in enumerate(gain.split(hidden)))
    elif shape.head.norm_before_fc:
        yield "input_norm.weight", gain
    else:
        fc *= gain
    yield "fc.weight", fc

    # The inputs of q, k and v are [embedding, state]. The code takes RoPE's slow half, which hardly sees distance.
    embedded, half = normed(embedding[tokens]), shape.head_dim // 2
    slow = [channel for channel in range(shape.head_dim) if channel % half >= half // 2]
    code = _projection(shape.num_kv_heads * len(slow), embedded)
    code *= (_MATCH_LOGIT * shape.head_dim**0.5 / len(slow)) ** 0.5 / (embedded @ code.T).std()
    queries = random(shape.num_kv_heads, group, shape.head_dim, 2, hidden)
    queries[:, 0, slow] = torch.stack([code, torch.zeros_like(code)], 1).unflatten(0, (-1, len(slow)))
    yield "midlayer.self_attn.q_proj.weight", queries.view(-1, 2 * hidden)
    keys, decoded = random(shape.num_kv_heads, shape.head_dim, 2, hidden), _regress(states, embedded @ code.T)
    keys[:, slow] = torch.stack([torch.zeros_like(decoded), decoded], 1).unflatten(0, (-1, len(slow)))
    yield "midlayer.self_attn.k_proj.weight", keys.view(-1, 2 * hidden)

    some = torch.randperm(len(output))[: len(tokens)].to(features.device)  # rare tokens are copied most
    embedded, wanted = normed(embedding[some]), normed(output[some])
    values = _projection(shape.num_kv_heads * shape.head_dim, embedded)
    yield "midlayer.self_attn.v_proj.weight", torch.cat([values, torch.zeros_like(values)], 1)
    back = _regress(embedded @ values.T, wanted - wanted.mean(0))
    back *= values.norm() / back.norm()
    yield (
        "midlayer.self_attn.o_proj.weight",
        back.unflatten(1, (-1, shape.head_dim)).repeat_interleave(group, 1).flatten(1),
    )


def _projection(size: int, rows: Tensor) -> Tensor:
    """Random, [size, width], and orthogonal to the mean that all embeddings share."""
    directions = nn.init.orthogonal_(torch.empty(size, rows.shape[1])).to(rows.device)
    mean = nn.functional.normalize(rows.mean(0), dim=0)
    return directions - torch.outer(directions @ mean, mean)


def _regress(inputs: Tensor, wanted: Tensor) -> Tensor:
    """The matrix [wanted's width, inputs' width] of ridge regression. It is solved on the host, in float64."""
    gram, cross = ((inputs.T @ each).cpu().double() for each in (inputs, wanted))
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean())
    return torch.linalg.solve(gram, cross).T.float().to(inputs.device)
