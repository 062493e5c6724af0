# @package _global_
# A draft for SmolLM2-135M from a few thousand of its own answers, on two CPU cores.
data:
  path: ${required:'answers from harness regenerate'}
loss:
  target_layer_ids: [4, 14, 22, 28]
  num_anchors: 40
  draft_vocab_size: 3072
  feature_cache: true
  head_lr_scale: 6.0
  decode_prompts: 8
  decode_tokens: 64
loader:
  batch_size: 8
train:
  epochs: 7
optim:
  lr: 8.0e-4
  betas: [0.9, 0.98]
  weight_decay: 0.1
  warmup: 0.02
  schedule: linear
eval:
  every: 300
diag:
  straggler:
    interval: 300
