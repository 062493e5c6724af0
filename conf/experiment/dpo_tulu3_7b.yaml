# @package _global_
# Tulu 3's DPO settings on a 7B model. Never run by this project.
# By `harness estimate`: 24 GB a rank on 8 GPUs, so 40 GB cards will do.
defaults:
  - override /loss: dpo
  - override /parallel: fsdp
  - override /model: olmo2_7b_sft
  - override /collator: packed_8k

data:
  path: ${required:'preference pairs'}
  max_length: 2048
  eval_max_examples: 512
loss:
  variant: dpo_norm
  beta: 5.0
  activation_checkpointing: true
loader:
  batch_size: 128
train:
  epochs: 1
optim:
  lr: 5.0e-7
  schedule: linear
  warmup: 0.1
eval:
  every: 500
