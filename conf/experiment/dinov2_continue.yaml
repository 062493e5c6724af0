# @package _global_
# Adapts a pretrained DINOv2 to your images. Its heads were never published, so new ones first learn on the frozen
# backbone; only then does the backbone follow, slowly.
defaults:
  - override /loss: ibot
  - override /model: dinov2_small

data:
  path: ${required:'a folder or manifest of images'}
  eval_loss_examples: 256
loss:
  head:
    prototypes: 4096
    hidden: 1024
    bottleneck: 256
  teacher:
    momentum: 0.99
  freeze_backbone: 0.25
  backbone_lr_scale: 0.1
  layer_decay: 0.9
loader:
  batch_size: 64
  micro_batch_size: 32
train:
  steps: 2000
optim:
  lr: 5.0e-4 # of the heads
  warmup: 0.05
  final_weight_decay: null
eval:
  every: 500
