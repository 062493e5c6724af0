"""The draft methods as their papers state them: one block at a time, whole logits, gradients by autograd.

It shares nothing with the product but the weights, which it reads by name.
"""

from dataclasses import dataclass

import torch
from torch.nn.functional import binary_cross_entropy_with_logits, silu

from harness.losses.draft.architecture import DFlash2Spec, Eagle3Spec, GruHeadSpec, MarkovHeadSpec


@dataclass
class Slot:
    depth: int
    label: int
    hidden: torch.Tensor
    base_logits: torch.Tensor
    logits: torch.Tensor
    teacher_logits: torch.Tensor | None
    confidence_logit: torch.Tensor | None
    selector_logits: torch.Tensor | None = None  # DFlash2's, for every token


class Reference:
    def __init__(self, draft, embedding, output, teacher=None):
        """`teacher` turns what `block` is given as `last` into logits."""
        self.teacher = teacher or (lambda hidden: output @ hidden)
        self.shape, self.weights = draft.architecture, dict(draft.named_parameters())
        self.embedding, self.output, self.tokens = embedding, output, draft.tokens
        self.rows = self.weights.get("lm_head.weight", output if self.tokens is None else output[self.tokens])

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)

    def norm(self, name, x):
        return x / (x.square().mean(-1, keepdim=True) + self.shape.rms_norm_eps).sqrt() * self.weights[f"{name}.weight"]

    def rope(self, x, positions):
        half = self.shape.head_dim // 2
        angles = positions[:, None, None] * self.shape.rope_theta ** (-torch.arange(half) / half)
        turned = torch.complex(x[..., :half], x[..., half:]) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag], dim=-1)

    def attend(self, name, queries, query_positions, seen, positions, visible):
        shape = self.shape
        q, k, v = (
            self.linear(f"{name}.{part}_proj", rows).unflatten(1, (-1, shape.head_dim))
            for part, rows in (("q", queries), ("k", seen), ("v", seen))
        )
        if f"{name}.q_norm.weight" in self.weights:
            q, k = self.norm(f"{name}.q_norm", q), self.norm(f"{name}.k_norm", k)
        q, k = self.rope(q, query_positions), self.rope(k, positions)
        k, v = (part.repeat_interleave(shape.num_heads // shape.num_kv_heads, dim=1) for part in (k, v))
        scores = (torch.einsum("qhd,khd->hqk", q, k) / shape.head_dim**0.5).masked_fill(~visible, -torch.inf)
        return self.linear(f"{name}.o_proj", torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1))

    def visible(self, layer, anchor, first, queries, keys):
        """`first` is the position of the block's first slot, and the others are positions too."""
        shape, queries = self.shape, queries[:, None]
        result = (keys <= queries) | (layer not in shape.causal_layers)
        if layer in shape.sliding_layers:
            in_window = (
                keys >= anchor - shape.sliding_window
                if shape.window_from_anchor
                else queries - keys < shape.sliding_window
            )
            result = result & (in_window | (keys >= first))
        return result

    def mlp(self, name, u):
        gate, up = self.linear(f"{name}.gate_proj", u), self.linear(f"{name}.up_proj", u)
        return self.linear(f"{name}.down_proj", silu(gate) * up)

    def conv(self, name, side, x, normed):
        if not isinstance(spec := self.shape.head, DFlash2Spec):
            return x
        delta = self.linear(f"{name}.kernel_projection", normed).unflatten(1, (2, spec.conv_kernel_size, -1))
        kernel = self.weights[f"{name}.base_kernel"][side] + delta[:, side].repeat_interleave(
            spec.conv_group_size, dim=-1
        )
        return torch.stack(
            [sum(kernel[i, r] * x[i - r] for r in range(min(i + 1, spec.conv_kernel_size))) for i in range(len(x))]
        )

    def block_states(self, ids, layer_states, anchor):
        shape = self.shape
        if isinstance(shape.head, Eagle3Spec):
            return self.chain_states(ids, layer_states, anchor)
        context = self.norm("hidden_norm", self.linear("fc", layer_states[:anchor]))
        z = self.embedding[[ids[anchor]] + [shape.mask_token_id] * (shape.block_size - 1)]
        positions = torch.arange(anchor + shape.block_size)
        for number in range(shape.num_layers):
            layer, visible = f"layers.{number}", self.visible(number, anchor, anchor, positions[anchor:], positions)
            normed = self.norm(f"{layer}.input_layernorm", z)
            u = self.conv(f"{layer}.attention_conv", 0, normed, normed)
            attended = self.attend(
                f"{layer}.self_attn", u, positions[anchor:], torch.cat([context, u]), positions, visible
            )
            z = z + self.conv(f"{layer}.attention_conv", 1, attended, normed)
            normed = self.norm(f"{layer}.post_attention_layernorm", z)
            output = self.mlp(f"{layer}.mlp", self.conv(f"{layer}.mlp_conv", 0, normed, normed))
            z = z + self.conv(f"{layer}.mlp_conv", 1, output, normed)
        return self.norm("norm", z)

    def chain_states(self, ids, layer_states, anchor):
        """EAGLE-3 as a plain causal layer, whose sequence of states grows by its own last output."""
        switches, g, outputs = self.shape.head, layer_states[:anchor], []
        if switches.norm_before_fc:
            g = self.norm("input_norm", g)
        if switches.fc_norm:
            taps = g.split(self.shape.hidden_size, dim=1)
            g = torch.cat([self.norm(f"fc_norm.{number}", tap) for number, tap in enumerate(taps)], dim=1)
        h = self.linear("fc", g)
        while len(outputs) < self.shape.block_size and len(h) < len(ids):
            positions, normed = torch.arange(len(h)), self.norm("midlayer.hidden_norm", h)
            u = torch.cat([self.norm("midlayer.input_layernorm", self.embedding[ids[1 : len(h) + 1]]), normed], dim=1)
            visible = self.visible(0, anchor, anchor - 1, positions[-1:], positions)
            a = (normed if switches.norm_before_residual else h)[-1:]
            a = a + self.attend("midlayer.self_attn", u[-1:], positions[-1:], u, positions, visible)
            a = a + self.mlp("midlayer.mlp", self.norm("midlayer.post_attention_layernorm", a))
            outputs.append(self.norm("norm", a))
            h = torch.cat([h, outputs[-1] if switches.norm_output else a])
        return torch.cat(outputs)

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
            base = self.rows @ hidden
            teacher = None if last is None else self.teacher(last[anchor + depth - 1])
            logits = self.widen(base + correction)
            slots.append(Slot(depth, ids[anchor + depth], hidden, self.widen(base), logits, teacher, confidence))
            if isinstance(shape.head, DFlash2Spec):
                query = self.weights["candidate_selector.predecessor_codebook"][ids[anchor + depth - 1]]
                query = query * self.linear("candidate_selector.hidden_projection", hidden)
                slots[-1].selector_logits = self.widen(
                    base + self.weights["candidate_selector.successor_codebook"] @ query
                )
        return slots

    def widen(self, logits):
        if self.tokens is None:
            return logits
        return torch.full([self.shape.vocab_size], -torch.inf).index_copy(0, self.tokens, logits)

    def head(self, hidden, previous, depth, state):
        """(correction to the logits, confidence logit, next state)"""
        spec = self.shape.head
        if not isinstance(spec, GruHeadSpec | MarkovHeadSpec):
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
        return sum(_dpace_block(settings, block) for block in blocks) / examples
    slots = [slot for block in blocks for slot in block]
    depths = torch.tensor([slot.depth for slot in slots])
    weights = torch.exp(-(depths - 1) / settings.gamma) if settings.gamma else torch.ones(len(slots))
    values = torch.stack([_slot_loss(settings, slot, base_share) for slot in slots])
    return (weights * values).sum() / weights.sum()


def teacher_probs(slot):
    """Over the draft's vocabulary."""
    return slot.teacher_logits.masked_fill(slot.logits.isinf(), -torch.inf).softmax(0)


def row_loss(kind, logits, slot):
    if kind == "ce":
        return cross_entropy(logits, slot.label)
    p, log_q = teacher_probs(slot)[logits.isfinite()], logits[logits.isfinite()].log_softmax(0)
    kl, accepted = (p * (p.log() - log_q)).sum(), torch.minimum(p, log_q.exp()).sum()
    share = (-3 * accepted).exp().detach()
    return {
        "kl": kl,
        "tv": 1 - accepted,
        "nla": -accepted.clamp(min=1e-5).log(),
        "lk": share * kl + (1 - share) * (1 - accepted),
    }[kind]


def _slot_loss(settings, slot, base_share):
    kind = settings.row_loss
    row = row_loss(kind, slot.logits, slot)
    if settings.name == "dflash2":
        label = slot.label if kind == "ce" else int(teacher_probs(slot).argmax())
        candidates = slot.logits.topk(settings.selector_top_k).indices.tolist()
        candidates = candidates if label in candidates else [*candidates[:-1], label]
        return row + settings.selector_weight * cross_entropy(slot.selector_logits[candidates], candidates.index(label))
    if settings.name != "dspark":
        return (1 - base_share) * row + base_share * row_loss(kind, slot.base_logits, slot)
    l1 = (
        (slot.logits.softmax(0) - (slot.teacher_logits.softmax(0) if kind == "ce" else teacher_probs(slot))).abs().sum()
    )
    bce = binary_cross_entropy_with_logits(slot.confidence_logit, (1 - l1.detach() / 2).clamp(0, 1))
    return settings.ce_weight * row + settings.l1_weight * l1 + settings.confidence_weight * bce


def _dpace_block(settings, block):
    alpha = settings.dpace_alpha
    accept_probs = torch.stack([(1 - alpha) * slot.logits.softmax(0)[slot.label] + alpha for slot in block]).detach()
    reached = accept_probs.cumprod(0)
    return sum(
        reached[place:].sum() * row_loss(settings.row_loss, slot.logits, slot) for place, slot in enumerate(block)
    )
