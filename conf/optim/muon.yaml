# torch.optim.Muon on hidden matrices, and AdamW on all other parameters. betas and eps are AdamW's.
defaults:
  - adamw
  - _self_

_target_: muon
lr: 1.0e-3
weight_decay: 0.1
momentum: 0.95
nesterov: true
ns_steps: 5 # Newton-Schulz iterations
adjust_lr_fn: match_rms_adamw # scales each update to the size of AdamW's, so that one rate suits both; or original
