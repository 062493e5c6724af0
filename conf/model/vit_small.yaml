# ViT-S/16, from scratch.
defaults:
  - vit_mini
  - _self_

vit:
  width: 384
  depth: 12
  heads: 6
  mlp_ratio: 4
  patch_size: 16
  image_size: 224
  layer_scale: 1.0e-5
