# @package _global_
# Sized for a demo on two CPU cores. For real settings see experiment/dspark_qwen3_4b.yaml.
loss:
  _target_: harness.losses.draft.config.DSparkConfig
  name: dspark
  num_layers: 1
  target_layer_ids: null # target layers that the draft reads; null spreads one per draft layer
  block_size: 7
  num_anchors: 16 # blocks per example
  mask_token_id: null # null: the tokeniser's mask token, else a spare row, else pad, end or unknown
  chunk_size: null # slots per product with the vocabulary; null suits the device
  loss_decay_gamma: 4.0 # a slot weighs exp(-(depth - 1) / gamma); null weighs all equally
  markov_rank: 64
  markov_head_type: vanilla # or gated, rnn
  confidence_head_with_markov: true
  ce_weight: 0.1
  l1_weight: 0.9
  confidence_weight: 1.0

loader:
  batch_size: 2
