# @package _global_
# docs/benchmarks.md has its result.
defaults:
  - shared/smollm2_draft
  - _self_
  - override /loss: domino

loss:
  block_size: 6
  emb_dim: 192
  pure_draft_prefix_len: 0
  lambda_base: 0.0
