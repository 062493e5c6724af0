# @package _global_
# A small ViT learns the features of a frozen, larger one. For a teacher that Lockstep trained, and so has heads,
# loss.distill.match=heads is DINOv3's distillation.
defaults:
  - override /loss: ibot
  - override /model: vit_small

data:
  path: ${required:'shards, a folder or a manifest of images'}
  eval_loss_examples: 256
collator:
  local_crops: 0
  masks: # they hide nothing, and choose the patches that are matched
    share: 1.0
    ratio: [1.0, 1.0]
loss:
  distill:
    teacher: facebook/dinov2-base
  koleo_weight: 0.0
  teacher:
    momentum: 0.99
  patch_embedding_lr_scale: 1.0
loader:
  batch_size: 256
  micro_batch_size: 64
train:
  steps: 20000
optim:
  lr: 1.0e-3
  warmup: 0.05
  final_weight_decay: null
eval:
  every: 2000
