# @package _global_
# docs/benchmarks.md has its result.
defaults:
  - shared/smollm2_draft
  - _self_
  - override /loss: eagle3

loss:
  target_layer_ids: [1, 22, 28] # llama.cpp takes exactly three, and copying needs an early one
  copy_init: true
  ttt_steps: 6 # six proposals, like the others
  norm_before_residual: true
  norm_before_fc: true
