# ViT-L/14, from scratch.
defaults:
  - vit_small
  - _self_

vit:
  width: 1024
  depth: 24
  heads: 16
  swiglu: true
  patch_size: 14
