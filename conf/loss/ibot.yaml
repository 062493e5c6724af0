# @package _global_
# Sized for a demo on two CPU cores. conf/experiment has real settings.
defaults:
  - override /data: images
  - override /model: vit_mini
  - override /collator: multicrop
  - override /optim: dinov2

loss:
  _target_: ibot
  name: ibot
  dino_weight: 1.0
  ibot_weight: 1.0
  koleo_weight: 0.1
  koleo_group_size: null # images among which KoLeo finds a neighbour; null is the whole step
  head:
    prototypes: 256
    hidden: 256
    bottleneck: 64
    separate: false # give patches a head of their own
    patch_prototypes: null # these three size that head; null is the size above
    patch_hidden: null
    patch_bottleneck: null
    weight_norm: true # of the prototypes; DINOv3 has none
  # Like optim.warmup, the three durations below are a share of the run if below 1, else a number of steps.
  teacher:
    momentum: 0.9 # moves to final_momentum on a cosine schedule
    final_momentum: 1.0
    temperature: 0.04 # moves to final_temperature linearly
    final_temperature: 0.04
    temperature_warmup: 0.3
  freeze_last_layer: 0.01 # how long the prototypes stay fixed
  freeze_backbone: 0 # how long only the heads learn
  student_temperature: 0.1
  targets: sinkhorn # or centering
  sinkhorn_iterations: 3
  centre_momentum: 0.9
  stochastic_depth: 0.0 # the probability that a crop skips a residual branch; drawn per image, so the same on any layout
  layer_decay: 1.0 # layer-wise learning-rate decay: each block's rate is this times the next block's
  patch_embedding_lr_scale: 0.2
  backbone_lr_scale: 1.0
  activation_checkpointing: false # recompute each block in backward: less memory, a third more time
  chunk_size: null # rows whose logits are computed at once; null chooses by device

  rope: # random changes of the student's coordinates, drawn for each crop; null is the model's own setting
    shift: null # up to this is added to each axis, which runs from -1 to 1
    jitter: null # each axis is scaled by 1/this to this
    rescale: null # and both together; a new model's own is 2
  gram: # Gram anchoring. Its durations are in steps
    weight: 0.0 # 0 turns it off
    start: 0 # it begins after this step
    ramp: 0 # over these steps its weight rises, and that of the local crops falls to local_weight
    local_weight: 0.5
    model: null # its teacher: a run, a folder or a Hugging Face id; null copies the averaged teacher...
    snapshot: null # ...after this step; null is start
    refresh_every: 0 # steps between further copies, counted from start; 0 makes none
    refreshes: null # at most this many
  distill:
    teacher: null # a frozen model that gives the targets: a run, a folder or a Hugging Face id
    match: features # or heads, for a teacher that Lockstep exported

  knn_neighbours: [20, 10, 100, 200] # the first gives eval/knn_accuracy
  knn_temperature: 0.07
  monitor_images: 256 # training images used for the collapse metrics
  probe: # the linear probe at the end
    steps: 500 # 0 turns it off
    batch_size: 128
    views: 1 # randomly cropped and mirrored copies of the bank, besides the plain one

loader:
  batch_size: 32
train:
  steps: 200
eval:
  every: 100
