# ViT-L/16 as DINOv3 builds it, from scratch.
defaults:
  - vit_large
  - _self_

vit:
  patch_size: 16
  image_size: 256
  registers: 4
  rope: true
