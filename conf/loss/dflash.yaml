# @package _global_
defaults:
  - shared/draft
  - _self_

loss:
  _target_: dflash
  name: dflash
  block_size: 8 # the anchor and seven proposals
  loss_decay_gamma: 4.0 # a slot's loss weight is exp(-(depth - 1) / gamma); null means equal weights
