# A small random model over bytes, built on the spot.
defaults:
  - smollm2
  - _self_

name: builtin:tiny
