# @package _global_
# docs/benchmarks.md has its result.
defaults:
  - shared/smollm2_draft
  - _self_
  - override /loss: dpace

loss:
  block_size: 7 # six proposals, like the others
