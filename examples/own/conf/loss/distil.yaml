# @package _global_
loss:
  _target_: distil.DistilLoss
  name: distil
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct # any model with the tokeniser of model.name
  temperature: 1.0
  shard_teacher: false # true splits its weights over the ranks

data:
  builtin: instructions
loader:
  batch_size: 4
train:
  steps: 50
optim:
  lr: 5.0e-5
