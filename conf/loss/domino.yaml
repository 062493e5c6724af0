# @package _global_
defaults:
  - shared/draft
  - _self_

loss:
  _target_: domino
  name: domino
  block_size: 7
  shift_label: true # slot 0 proposes too, so a block makes block_size proposals instead of block_size - 1
  loss_decay_gamma: 4.0 # a slot's loss weight is exp(-(depth - 1) / gamma); null means equal weights
  gru_hidden_dim: 256
  emb_dim: 64 # rank of the correction to the logits
  pure_draft_prefix_len: 1 # proposals up to this depth come from the backbone alone
  lambda_base: 1.0 # weight of the backbone's own loss at the first step
  lambda_base_decay: 0.5 # share of the run over which that weight falls to 0
  draft_vocab_size: null # no server takes one with this method
  num_anchors: 16
