# @package _global_
defaults:
  - shared/any_draft
  - _self_

loss:
  _target_: eagle3
  name: eagle3
  row_loss: kl
  ttt_steps: 7 # of the training-time test, and so the proposals of a round
  step_decay: 0.8 # step s has the loss weight step_decay ** s
  copy_init: false # start from weights that copy from the context, which helps a short run most
  train_lm_head: false # it starts as the target's rows
  norm_before_residual: false # the residual is the normed state; SGLang lacks it
  norm_before_fc: false # one norm over the target's joined states
  fc_norm: false # or one norm for each of them
  norm_output: false # the next step reads the normed output; with fc_norm this is EAGLE-3.1
