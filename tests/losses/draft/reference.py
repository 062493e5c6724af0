"""The draft methods as their papers state them: one block at a time, whole logits, gradients by autograd.

It shares nothing with the product but the weights, which it reads by name.
"""

from dataclasses import dataclass

import torch
from torch.nn.functional import binary_cross_entropy_with_logits, silu

from harness.losses.draft.architecture import GruHeadSpec, MarkovHeadSpec


@dataclass
class Slot:
    depth: int
    label: int
    hidden: torch.Tensor
    base_logits: torch.Tensor
    logits: torch.Tensor
    teacher_logits: torch.Tensor | None
    confidence_logit: torch.Tensor | None


class Reference:
    def __init__(self, draft, embedding, output, teacher=None):
        """`teacher` turns what `block` is given as `last` into logits."""
        self.teacher = teacher or (lambda hidden: output @ hidden)
        self.shape, self.weights = draft.architecture, dict(draft.named_parameters())
        self.embedding, self.output, self.tokens = embedding, output, draft.tokens

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)

    def norm(self, name, x):
        return x / (x.square().mean(-1, keepdim=True) + self.shape.rms_norm_eps).sqrt() * self.weights[f"{name}.weight"]

    def rope(self, x, positions):
        half = self.shape.head_dim // 2
        angles = positions[:, None, None] * self.shape.rope_theta ** (-torch.arange(half) / half)
        turned = torch.complex(x[..., :half], x[..., half:]) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag], dim=-1)

    def block_states(self, ids, layer_states, anchor):
        shape = self.shape
        context = self.norm("hidden_norm", self.linear("fc", layer_states[:anchor]))
        z = self.embedding[[ids[anchor]] + [shape.mask_token_id] * (shape.block_size - 1)]
        positions = torch.arange(anchor + shape.block_size)
        for layer in (f"layers.{number}" for number in range(shape.num_layers)):
            u = self.norm(f"{layer}.input_layernorm", z)
            seen = torch.cat([context, u])
            q, k, v = (
                self.linear(f"{layer}.self_attn.{name}_proj", rows).unflatten(1, (-1, shape.head_dim))
                for name, rows in (("q", u), ("k", seen), ("v", seen))
            )
            q = self.rope(self.norm(f"{layer}.self_attn.q_norm", q), positions[anchor:])
            k = self.rope(self.norm(f"{layer}.self_attn.k_norm", k), positions)
            k, v = (part.repeat_interleave(shape.num_heads // shape.num_kv_heads, dim=1) for part in (k, v))
            attention = (torch.einsum("qhd,khd->hqk", q, k) / shape.head_dim**0.5).softmax(-1)
            z = z + self.linear(f"{layer}.self_attn.o_proj", torch.einsum("hqk,khd->qhd", attention, v).flatten(1))
            u = self.norm(f"{layer}.post_attention_layernorm", z)
            gate, up = self.linear(f"{layer}.mlp.gate_proj", u), self.linear(f"{layer}.mlp.up_proj", u)
            z = z + self.linear(f"{layer}.mlp.down_proj", silu(gate) * up)
        return self.norm("norm", z)

    def block(self, ids, targets, layer_states, last, anchor):
        """The supervised slots of one block of one document."""
        shape, slots, state = self.shape, [], None
        for slot, hidden in enumerate(self.block_states(ids, layer_states, anchor)):
            depth = slot + shape.shift
            if depth == 0 or anchor + depth >= len(ids):
                continue
            correction, confidence, state = self.head(hidden, ids[anchor + depth - 1], depth, state)
            if not targets[anchor + depth]:
                if isinstance(shape.head, MarkovHeadSpec):
                    break
                continue
            base = (self.output if self.tokens is None else self.output[self.tokens]) @ hidden
            teacher = None if last is None else self.teacher(last[anchor + depth - 1])
            logits = self.widen(base + correction)
            slots.append(Slot(depth, ids[anchor + depth], hidden, self.widen(base), logits, teacher, confidence))
        return slots

    def widen(self, logits):
        if self.tokens is None:
            return logits
        return torch.full([self.shape.vocab_size], -torch.inf).index_copy(0, self.tokens, logits)

    def head(self, hidden, previous, depth, state):
        """(correction to the logits, confidence logit, next state)"""
        spec = self.shape.head
        if spec is None:
            return 0, None, None
        if isinstance(spec, GruHeadSpec):
            state = torch.zeros(spec.state_size) if state is None else state
            x_reset, x_update, x_new = (self.weights["prefix_gru.weight_ih_l0"] @ self.embedding[previous]).chunk(3)
            s_reset, s_update, s_new = (self.weights["prefix_gru.weight_hh_l0"] @ state).chunk(3)
            update = (x_update + s_update).sigmoid()
            state = update * state + (1 - update) * (x_new + (x_reset + s_reset).sigmoid() * s_new).tanh()
            correction = self.linear("embed_proj.2", silu(self.linear("embed_proj.0", torch.cat([hidden, state]))))
            return correction * (depth > spec.pure_prefix), None, state

        feature = embedded = self.weights["markov_head.markov_w1.weight"][previous]
        if spec.kind == "gated":
            feature = self.linear("markov_head.gate_proj", torch.cat([hidden, embedded])).sigmoid() * embedded
        if spec.kind == "rnn":
            state = torch.zeros(spec.rank) if state is None else state
            keep, new, out = self.linear("markov_head.joint_proj", torch.cat([state, embedded, hidden])).chunk(3)
            feature, state = out.tanh(), keep.sigmoid() * state + (1 - keep.sigmoid()) * new.tanh()
        seen = torch.cat([hidden, embedded]) if spec.feeds_confidence else hidden
        return self.linear("markov_head.markov_w2", feature), self.linear("confidence_head.proj", seen)[0], state


def cross_entropy(logits, label):
    """None of it for a label outside the draft's vocabulary."""
    return -logits.log_softmax(0)[label] if logits[label].isfinite() else torch.zeros(())


def objective(settings, blocks, *, examples, base_share=0.0):
    """The loss of `blocks`, each a list of slots, which came from this many examples."""
    if settings.name == "dpace":
        return sum(_dpace_block(settings.dpace_alpha, block) for block in blocks) / examples
    slots = [slot for block in blocks for slot in block]
    depths = torch.tensor([slot.depth for slot in slots])
    weights = torch.exp(-(depths - 1) / settings.gamma) if settings.gamma else torch.ones(len(slots))
    values = torch.stack([_slot_loss(settings, slot, base_share) for slot in slots])
    return (weights * values).sum() / weights.sum()


def _slot_loss(settings, slot, base_share):
    ce = cross_entropy(slot.logits, slot.label)
    if settings.name != "dspark":
        return (1 - base_share) * ce + base_share * cross_entropy(slot.base_logits, slot.label)
    l1 = (slot.logits.softmax(0) - slot.teacher_logits.softmax(0)).abs().sum()
    bce = binary_cross_entropy_with_logits(slot.confidence_logit, (1 - l1.detach() / 2).clamp(0, 1))
    return settings.ce_weight * ce + settings.l1_weight * l1 + settings.confidence_weight * bce


def _dpace_block(alpha, block):
    accept_probs = torch.stack([(1 - alpha) * slot.logits.softmax(0)[slot.label] + alpha for slot in block]).detach()
    reached = accept_probs.cumprod(0)
    return sum(reached[position:].sum() * cross_entropy(slot.logits, slot.label) for position, slot in enumerate(block))
