# Micro-batches that keep a GPU busy.
defaults:
  - packed
  - _self_

max_tokens: 8192
