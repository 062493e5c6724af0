defaults:
  - smollm2
  - _self_

name: allenai/OLMo-2-1124-7B-SFT
