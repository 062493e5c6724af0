# @package _global_
# dinov2_continue, cut down to ten minutes on two CPU cores. Needs dataset-fashion-mnist.
# Tuned on a split of the training set: data.eval_path=null
defaults:
  - dinov2_continue
  - _self_

data:
  path: /usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz
  eval_path: /usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz
  sample: first
  bank_max_examples: 3000
  eval_max_examples: 4000
  eval_loss_examples: 8
collator: # mild, since the images are small, grey and all face one way
  global_size: 84
  global_area: [0.8, 1.0]
  local_crops: 0
  mirror: 0
  blur: [0, 0, 0]
  solarize: [0, 0, 0]
  eval_crop: 1.0
loss:
  ibot_weight: 0.3
  koleo_weight: 0.2
  head:
    prototypes: 512
    hidden: 512
    bottleneck: 128
  teacher:
    momentum: 0.85 # or the teacher would hardly move in so few steps
  monitor_images: 32
  probe:
    steps: 0
loader:
  batch_size: 32
train:
  steps: 150
optim:
  lr: 1.0e-3
eval:
  every: 0
