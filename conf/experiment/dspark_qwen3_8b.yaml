# @package _global_
# The DSpark paper's settings. Checked to compose; never run by this project.
defaults:
  - dspark_qwen3_4b
  - override /model: qwen3_8b
