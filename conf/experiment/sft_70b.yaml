# @package _global_
# Fine-tuning a model of 70 billion parameters. Never run by this project.
# By `harness estimate`: 46 GB a rank on 64 GPUs, so 80 GB cards will do.
defaults:
  - sft_chat
  - _self_
  - override /model: llama3_70b

data:
  max_length: 8192
optim:
  lr: 2.0e-6
