# @package _global_
# The DSpark paper's settings. Never run by this project.
# By `harness estimate`: 31 GB a rank on 8 GPUs, so 40 GB cards will do.
defaults:
  - override /loss: dspark
  - override /model: qwen3_4b
  - override /collator: packed_8k

data:
  path: ${required:'chats answered by the target itself'}
  max_length: 4096
  eval_max_examples: 512
loss:
  num_layers: 5
  num_anchors: 512
  markov_rank: 256
  decode_prompts: 32
  decode_tokens: 128
loader:
  batch_size: 512
  micro_batch_size: 4 # each example brings its own anchors, however short it is
train:
  epochs: 10
eval:
  every: 1000
