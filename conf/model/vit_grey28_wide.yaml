# Four large patches give a better CLS token than sixteen, and no useful dense features.
defaults:
  - vit_grey28
  - _self_

vit:
  width: 192
  patch_size: 14
