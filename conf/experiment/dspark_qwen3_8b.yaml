# @package _global_
# The DSpark paper's settings. Never run by this project.
# By `harness estimate`: 51 GB a rank on 8 GPUs, so 80 GB cards will do.
defaults:
  - dspark_qwen3_4b
  - override /model: qwen3_8b
