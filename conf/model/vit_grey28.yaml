# For grey images of 28 x 28 pixels, from scratch. In a short run, width helps more than depth.
defaults:
  - vit_mini
  - _self_

vit:
  width: 128
  depth: 2
  patch_size: 7
  image_size: 28
  channels: 1
