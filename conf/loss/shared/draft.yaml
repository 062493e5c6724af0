# @package _global_
# What the methods that predict a whole block in one pass share.
defaults:
  - any_draft
  - _self_

loss:
  num_layers: 1
  mask_token_id: null # null: the tokeniser's mask token, else an unused embedding row, else pad, end or unknown
  sliding_layers: null # the layers that have sliding_window, from 0; null means all
  causal_blocks: null # whether a slot sees no later slot of its block; null means only in layers with a window
