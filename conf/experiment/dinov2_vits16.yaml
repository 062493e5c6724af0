# @package _global_
# DINOv2's default settings, on a ViT-S/16 from scratch. Never run to the end by this project.
# By `harness estimate`: 9 GB a rank on 8 GPUs, so 16 GB cards will do.
defaults:
  - override /loss: ibot
  - override /model: vit_small

data:
  path: ${required:'a folder or manifest of images'}
  eval_max_examples: 10000
  bank_max_examples: 50000
loss:
  head:
    prototypes: 65536
    hidden: 2048
    bottleneck: 256
  teacher:
    momentum: 0.992
    final_temperature: 0.07
  targets: centering
  stochastic_depth: 0.3
  layer_decay: 0.9
  probe:
    steps: 12500
    views: 4
loader:
  batch_size: 512
  micro_batch_size: 64
train:
  steps: 125000
optim:
  lr: 4.0e-3
  reference_batch_size: 1024
eval:
  every: 12500
