# @package _global_
# The DSpark paper's settings. Checked to compose; never run by this project.
defaults:
  - override /loss: dspark
  - override /model: qwen3_4b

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
train:
  epochs: 10
eval:
  every: 1000
