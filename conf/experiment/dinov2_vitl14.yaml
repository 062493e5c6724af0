# @package _global_
# DINOv2's settings for a ViT-L/14 from scratch. Never run by this project.
# By `harness estimate`: 34 GB a rank on 32 GPUs, so 40 GB cards will do.
defaults:
  - dinov2_vits16
  - _self_
  - override /model: vit_large

loss:
  head:
    prototypes: 131072
    bottleneck: 384
    separate: true
    patch_bottleneck: 256
  teacher:
    momentum: 0.994
    temperature_warmup: 0.06
  freeze_last_layer: 0.002
  targets: sinkhorn
  stochastic_depth: 0.4
  layer_decay: 1.0
loader:
  batch_size: 3072
  micro_batch_size: 32
train:
  steps: 625000
optim:
  lr: 2.0e-4
  warmup: 0.16
  final_weight_decay: 0.2
