# @package _global_
# From scratch on two CPU cores. Needs `apt-get install dataset-fashion-mnist`.
defaults:
  - override /loss: ibot
  - override /model: vit_grey28

data:
  path: /usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz
  eval_path: /usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz
  sample: first # the first 10,000 training images vote on the first 2,000 test images
  eval_loss_examples: 256
collator:
  global_area: [0.6, 1.0]
  local_crops: 2
  local_area: [0.2, 0.6]
  interpolation: bilinear
  blur: [0, 0, 0]
  solarize: [0, 0, 0]
  mean: [0.286]
  std: [0.353]
loss:
  teacher:
    momentum: 0.96
loader:
  batch_size: 64
train:
  steps: 1150
eval:
  every: 1000
