# @package _global_
# DPO on about a thousand short pairs, in minutes on two CPU cores. docs/benchmarks.md has its result.
defaults:
  - override /loss: dpo

data:
  path: ${required:'preference pairs'}
  eval_fraction: 0.1
  eval_max_examples: null
loader:
  batch_size: 4
train:
  steps: 40
optim:
  lr: 1.0e-5
  warmup: 0.1
  schedule: linear
eval:
  every: 0
