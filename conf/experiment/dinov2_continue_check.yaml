# @package _global_
# dinov2_continue, cut down to minutes on a CPU: does the pretrained k-NN hold? Needs dataset-fashion-mnist.
defaults:
  - dinov2_continue
  - _self_

data:
  path: /usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz
  eval_path: /usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz
  sample: first
  max_examples: 640
  eval_max_examples: 500
  eval_loss_examples: 8
collator:
  global_size: 84
  local_crops: 2
  eval_crop: 1.0
loss:
  teacher:
    momentum: 0.9 # or the teacher would hardly move in so few steps
  monitor_images: 32
  probe:
    steps: 0
loader:
  batch_size: 8
train:
  steps: 60
eval:
  every: 0
