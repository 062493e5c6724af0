# @package _global_
# What all draft methods share, sized for a demo on two CPU cores. conf/experiment has real settings.
# ${demo:A,B} is A only for the default model on the built-in data, which have four minutes to learn; else it is B.
loss:
  target_layer_ids: null # target layers that the draft reads; null spreads one per draft layer, or three for EAGLE-3
  num_anchors: ${demo:32,16} # blocks per example; null starts one at every possible token
  row_loss: ${demo:kl,ce} # against the data's token; or kl, tv, lk, nla against the target's distribution
  draft_vocab_size: ${demo:2048,null} # propose only this many of the most frequent tokens; null means all
  regenerate: ${demo:true,false} # train on the target's greedy answers to the data's prompts, made at the start
  sliding_window: null # a slot sees this many positions, up to its own; null means all
  window_from_anchor: false # true gives every slot the same window, before the anchor, as speculators trains
  feature_cache: ${demo:true,false} # keep the target's features on disk, for later epochs and other jobs
  head_lr_scale: ${demo:15.0,1.0} # factor on optim.lr for the heads and the norms; short runs gain from 5 to 10
  attention: auto # flex (block-sparse, CUDA only) or sdpa; auto chooses by device
  chunk_size: null # slots whose logits are computed at once; null chooses by device
  warm_start: null # start from this draft: a run, a folder in any layout, or a Hugging Face id
  decode_prompts: ${demo:32,16} # of each held-out set, decoded at every evaluation for eval/accepted_length; 0 turns it off
  decode_tokens: ${demo:32,24} # new tokens for each

loader:
  batch_size: 2
