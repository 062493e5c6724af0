lr: 6.0e-4
weight_decay: 0.0 # on matrices only
betas: [0.9, 0.999]
eps: 1.0e-8
warmup: 0.04 # below 1, a share of the run; from 1, a number of steps
schedule: cosine # or linear, constant
final_lr_share: 0.0 # where the decay ends, as a share of lr
clip: 1.0 # gradient norm; null for none
