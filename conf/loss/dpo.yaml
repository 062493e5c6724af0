# @package _global_
# Sized for a demo on two CPU cores. conf/experiment has real settings.
loss:
  _target_: dpo
  name: dpo
  variant: dpo # or dpo_norm, simpo, wpo, hinge, ipo
  beta: null # null is 5 for dpo_norm, 2 for simpo, and 0.1 otherwise
  label_smoothing: 0.0
  gamma_beta_ratio: null # SimPO's margin; null is 0.3
  sft_weight: 0.0 # adds this much of the chosen answers' mean cross-entropy
  reference: null # a Hugging Face id or a folder; null is model.name as it starts, without any adapter
  activation_checkpointing: false # recompute each layer in backward: less memory, a third more time
  chunk_size: null # target tokens whose logits are computed at once; null chooses by device
  samples: 3 # held-out prompts that the model answers at each evaluation; 0 switches samples off
  sample_prompts: null # a list of your own, in place of those
  sample_tokens: 32 # of each answer, at most
  balance_weight: null # of the balance loss in a mixture of experts; null is the model's own
  export_dtype: null # bfloat16, float16 or float32; null is the dtype that the model came in

data:
  eval_max_examples: 32
loader:
  batch_size: 2
train:
  steps: 50
optim:
  lr: 2.0e-5
