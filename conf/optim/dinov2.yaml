# DINOv2's AdamW. The reference recipes also scale lr with the batch, through reference_batch_size.
defaults:
  - adamw
  - _self_

lr: 2.0e-3
weight_decay: 0.04 # not on biases, norms and LayerScale
final_weight_decay: 0.4
warmup: 0.1
warmup_from_zero: true
min_lr: 1.0e-6
clip: 3.0 # for the backbone and for each head
