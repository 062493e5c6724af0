# @package _global_
defaults:
  - shared/draft
  - _self_

loss:
  _target_: dpace
  name: dpace
  block_size: 8 # the anchor and seven proposals
  dpace_alpha: 0.5 # floor on a slot's acceptance probability, so that deep slots keep some weight
  dpace_weighting: full # or the ablations cumulative, continuation
