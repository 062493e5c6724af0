# @package _global_
defaults:
  - shared/draft
  - _self_

loss:
  _target_: dspark
  name: dspark
  block_size: 7
  loss_decay_gamma: 4.0 # a slot's loss weight is exp(-(depth - 1) / gamma); null means equal weights
  markov_rank: 64
  markov_head_type: vanilla # or gated, rnn
  confidence_head_with_markov: true
  ce_weight: 0.1
  l1_weight: 0.9
  confidence_weight: 1.0
