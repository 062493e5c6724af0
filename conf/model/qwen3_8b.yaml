defaults:
  - smollm2
  - _self_

name: Qwen/Qwen3-8B
