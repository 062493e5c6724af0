# A small random model built on the spot: over bytes for text, a vision transformer for images.
defaults:
  - smollm2
  - _self_

name: builtin:tiny
