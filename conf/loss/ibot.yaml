# @package _global_
# Sized for a demo on two CPU cores. conf/experiment has real settings.
defaults:
  - override /data: images
  - override /model: vit_mini
  - override /collator: multicrop
  - override /optim: dinov2

loss:
  _target_: ibot
  name: ibot
  dino_weight: 1.0
  ibot_weight: 1.0
  koleo_weight: 0.1
  head:
    prototypes: 256
    hidden: 256
    bottleneck: 64
    separate: false # give patches a head of their own
    patch_bottleneck: null # of that head; null is bottleneck
  # Like optim.warmup, the three durations below are a share of the run if below 1, else a number of steps.
  teacher:
    momentum: 0.9 # moves to final_momentum on a cosine schedule
    final_momentum: 1.0
    temperature: 0.04 # moves to final_temperature linearly
    final_temperature: 0.04
    temperature_warmup: 0.3
  freeze_last_layer: 0.01 # how long the prototypes stay fixed
  freeze_backbone: 0 # how long only the heads learn
  student_temperature: 0.1
  targets: sinkhorn # or centering
  sinkhorn_iterations: 3
  centre_momentum: 0.9
  stochastic_depth: 0.0 # the probability that a crop skips a residual branch; drawn per image, so the same on any layout
  layer_decay: 1.0 # layer-wise learning-rate decay: each block's rate is this times the next block's
  patch_embedding_lr_scale: 0.2
  backbone_lr_scale: 1.0
  activation_checkpointing: false # recompute each block in backward: less memory, a third more time
  chunk_size: null # rows whose logits are computed at once; null chooses by device

  knn_neighbours: [20, 10, 100, 200] # the first gives eval/knn_accuracy
  knn_temperature: 0.07
  monitor_images: 256 # training images used for the collapse metrics
  probe: # the linear probe at the end
    steps: 500 # 0 turns it off
    batch_size: 128
    views: 1 # randomly cropped and mirrored copies of the bank, besides the plain one

loader:
  batch_size: 32
train:
  steps: 200
eval:
  every: 100
