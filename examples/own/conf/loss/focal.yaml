_target_: focal.FocalLoss
name: focal
gamma: 2.0
keep: 0.9 # share of the targets that is trained on
