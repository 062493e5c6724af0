# @package _global_
# EAGLE-3 with SpecForge's steps, vocabulary and optimiser. Never run by this project.
# By `harness estimate`: 33 GB a rank on 8 GPUs, so 40 GB cards will do.
defaults:
  - override /loss: eagle3
  - override /model: qwen3_8b
  - override /collator: packed_8k

data:
  path: ${required:'chats answered by the target itself'}
  max_length: 4096
  eval_max_examples: 512
loss:
  num_anchors: null
  draft_vocab_size: 32000
  train_lm_head: true
  decode_prompts: 128
  decode_tokens: 128
loader:
  batch_size: 8
  micro_batch_size: 1
train:
  epochs: 10
optim:
  lr: 1.0e-4
  clip: 0.5
eval:
  every: 1000
