# @package _global_
# DINOv3's objective, heads and schedules, on a ViT-L/16 from scratch. Never run to the end by this project.
# By `harness estimate`: 16 GB a rank on 256 GPUs, so 24 GB cards will do.
# Its schedules are counted in steps and then constant, so `resume=RUN train.steps=N` goes on without a jump.
# It keeps the rate and the momentum when Gram anchoring begins, where DINOv3 moves to 3e-5 and 0.999.
defaults:
  - override /loss: ibot
  - override /model: vit_large_rope
  - override /parallel: fsdp

data:
  path: ${required:'shards, a folder or a manifest of images'}
  eval_max_examples: 10000
  bank_max_examples: 50000
collator:
  global_size: 256
  local_size: 112
  frozen_size: 512
  mirror: 0
loss:
  koleo_group_size: 16
  head:
    prototypes: 262144
    hidden: 8192
    bottleneck: 512
    separate: true
    patch_prototypes: 98304
    patch_hidden: 4096
    patch_bottleneck: 384
    weight_norm: false
  teacher:
    momentum: 0.994
    final_momentum: ${.momentum}
    final_temperature: 0.07
    temperature_warmup: 100000
  freeze_last_layer: 5000
  stochastic_depth: 0.4
  layer_decay: 0.98
  gram:
    weight: 2.0
    start: 1000000
    ramp: 1000
    snapshot: 200000
    refresh_every: 10000
    refreshes: 3
  probe:
    steps: 12500
    views: 4
loader:
  batch_size: 4096
  micro_batch_size: 16
train:
  steps: 1200000
optim:
  lr: 5.0e-5
  reference_batch_size: 64 # DINOv3 scales its rate by 4 x sqrt(batch / 1024)
  schedule: constant
  warmup: 100000
  betas: [0.9, 0.99]
  final_weight_decay: null
  clip: 30.0
eval:
  every: 12500
