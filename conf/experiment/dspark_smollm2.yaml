# @package _global_
# docs/benchmarks.md has its result.
defaults:
  - shared/smollm2_draft
  - _self_
  - override /loss: dspark

loss:
  block_size: 6
  markov_rank: 128
  # L1 has next to no gradient until the two distributions overlap, which takes most of so short a run.
  ce_weight: 1.0
  l1_weight: 0.5
  confidence_weight: 0.1
