# @package _global_
# The DSpark paper's settings. Checked to compose; never run by this project.
defaults:
  - override /loss: dspark

model:
  name: Qwen/Qwen3-4B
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
collator:
  max_tokens: 4096
loader:
  batch_size: 512
train:
  epochs: 10
eval:
  every: 1000
