defaults:
  - smollm2
  - _self_

name: facebook/dinov2-small
