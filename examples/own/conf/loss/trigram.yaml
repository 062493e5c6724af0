# @package _global_
defaults:
  - shared/draft
  - _self_

loss:
  _target_: trigram.TrigramDraft
  name: trigram
  block_size: 7
  shift_label: true # slot 0 proposes too
  loss_decay_gamma: 4.0
  rank: 64
