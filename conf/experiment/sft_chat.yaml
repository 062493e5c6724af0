# @package _global_
# A common starting point for fine-tuning a model of a few billion parameters. Never run by this project.
# By `harness estimate`, with model=qwen3_8b: 26 GB a rank on 8 GPUs, so 40 GB cards will do.
defaults:
  - override /loss: sft
  - override /parallel: fsdp
  - override /collator: packed_8k

data:
  path: ${required:'chats, or prompts with completions'}
  max_length: 4096
  eval_max_examples: 512
loss:
  activation_checkpointing: true
loader:
  batch_size: 128
train:
  epochs: 2
optim:
  lr: 1.0e-5
  schedule: linear
eval:
  every: 500
