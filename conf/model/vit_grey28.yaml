# For grey images of 28 x 28 pixels, from scratch.
defaults:
  - vit_mini
  - _self_

vit:
  patch_size: 7
  image_size: 28
  channels: 1
