# @package _global_
# What all draft methods share, sized for a demo on two CPU cores. conf/experiment has real settings.
loss:
  num_layers: 1
  target_layer_ids: null # target layers that the draft reads; null spreads one per draft layer
  num_anchors: 16 # blocks per example
  mask_token_id: null # null: the tokeniser's mask token, else an unused embedding row, else pad, end or unknown
  draft_vocab_size: null # propose only this many of the most frequent tokens; null means all
  feature_cache: false # keep the target's features on disk, for later epochs and other jobs
  head_lr_scale: 1.0 # factor on optim.lr for the heads and the norms; short runs gain from 5 to 10
  attention: auto # flex (block-sparse, CUDA only) or sdpa; auto chooses by device
  chunk_size: null # slots whose logits are computed at once; null chooses by device
  warm_start: null # start from the draft in this folder: a run, or any layout of `harness export`
  decode_prompts: 3 # held-out prompts that the last evaluation decodes, for eval/accepted_length; 0 turns it off
  decode_tokens: 16 # new tokens for each

loader:
  batch_size: 2
