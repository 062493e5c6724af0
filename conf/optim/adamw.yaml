_target_: adamw # or any optimiser class, such as torch.optim.SGD, with its own keys: +optim.momentum=0.9
lr: 6.0e-4
weight_decay: 0.0 # on matrices only
betas: null # null is the optimiser's own default: [0.9, 0.999] for AdamW
eps: null # likewise: 1.0e-8 for AdamW
warmup: 0.04 # below 1, a share of the run; from 1, a number of steps
schedule: cosine # or linear, constant, wsd (warm-up, stable, linear decay)
decay: null # the length of the decay of wsd, given like warmup; null is 0.2
final_lr_share: 0.0 # where the decay ends, as a share of lr
clip: 1.0 # gradient norm; null for none
warmup_from_zero: false # true spends the first step on a rate of 0, as DINOv2 does
min_lr: 0.0 # the decay ends no lower than this
final_weight_decay: null # weight_decay moves here along a cosine; null keeps it fixed
reference_batch_size: null # if set, the peak rate is lr x sqrt(loader.batch_size / this)
