# @package _global_
defaults:
  - shared/draft
  - _self_

loss:
  _target_: dflash2
  name: dflash2
  block_size: 8 # the anchor and seven proposals
  row_loss: kl
  loss_decay_gamma: 4.0 # a slot's loss weight is exp(-(depth - 1) / gamma); null means equal weights
  conv_kernel_size: 2
  conv_group_size: 16 # channels that share the part of a kernel that depends on the input
  selector_rank: 64
  selector_top_k: 16 # candidates for each slot
  selector_weight: 1.0
  draft_vocab_size: null # no server takes one with this method
  num_anchors: 16
