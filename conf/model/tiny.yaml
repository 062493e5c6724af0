# A small random model with no download: byte-level for text, a vision transformer for images.
defaults:
  - smollm2
  - _self_

name: builtin:tiny
