# @package _global_
# Sized for a demo on two CPU cores. conf/experiment has real settings.
loss:
  _target_: sft
  name: sft
  activation_checkpointing: false # recompute each layer in backward: less memory, a third more time
  chunk_size: null # target tokens whose logits are computed at once; null chooses by device
  samples: 3 # held-out prompts that the model answers at each evaluation; 0 switches samples off
  sample_prompts: null # a list of your own, in place of those
  sample_tokens: 32 # of each answer, at most
  balance_weight: null # of the balance loss in a mixture of experts; null is the model's own
  export_dtype: null # bfloat16, float16 or float32; null is the dtype that the model came in

data:
  builtin: instructions
loader:
  batch_size: 4
train:
  steps: 50
optim:
  lr: 1.0e-4
