# @package _global_
# From scratch on two CPU cores. Needs `apt-get install dataset-fashion-mnist`.
# Tuned on a split of the training set: data.eval_path=null data.eval_max_examples=4000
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
  local_crops: 0 # at four patches each, they help less than masking every global crop
  interpolation: bilinear
  mirror: 0
  blur: [0, 0, 0]
  solarize: [0, 0, 0]
  mean: [0.286]
  std: [0.353]
  masks:
    share: 1.0
loss:
  teacher:
    momentum: 0.97
  patch_embedding_lr_scale: 1.0
loader:
  batch_size: 64
train:
  steps: 4690 # five epochs
optim:
  lr: 1.0e-3
eval:
  every: 1000
