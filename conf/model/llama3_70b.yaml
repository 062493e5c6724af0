defaults:
  - smollm2
  - _self_

name: meta-llama/Llama-3.1-70B-Instruct
