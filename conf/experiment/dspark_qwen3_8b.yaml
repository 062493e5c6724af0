# @package _global_
# The DSpark paper's settings. Checked to compose; never run by this project.
defaults:
  - dspark_qwen3_4b
  - _self_

model:
  name: Qwen/Qwen3-8B
