# @package _global_
# From scratch on two CPU cores. Needs `apt-get install dataset-fashion-mnist`.
# Tuned on a split of the training set: data.eval_path=null data.eval_max_examples=4000
defaults:
  - override /loss: ibot
  - override /model: vit_grey28_wide

data:
  path: /usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz
  eval_path: /usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz
  sample: first # the first 10,000 training images vote on the first 2,000 test images
  eval_loss_examples: 256
collator:
  global_area: [0.8, 1.0]
  local_crops: 0
  interpolation: bilinear
  mirror: 0
  jitter:
    brightness: 0.6
    contrast: 0.6
  blur: [0, 0, 0]
  solarize: [0, 0, 0]
  mean: [0.286]
  std: [0.353]
  masks:
    share: 0.6
    ratio: [0.25, 0.6]
    least_block: 1
loss:
  ibot_weight: 0.3
  koleo_weight: 0.2
  head:
    prototypes: 512
  teacher:
    momentum: 0.97
  patch_embedding_lr_scale: 1.0
loader:
  batch_size: 128
train:
  steps: 4690 # ten epochs
optim:
  lr: 1.5e-3
eval:
  every: 1000
