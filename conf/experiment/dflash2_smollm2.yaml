# @package _global_
# docs/benchmarks.md has its result. To serve it, set loss.draft_vocab_size=null.
defaults:
  - shared/smollm2_draft
  - _self_
  - override /loss: dflash2

loss:
  block_size: 7 # six proposals, like the others
  selector_rank: 128
