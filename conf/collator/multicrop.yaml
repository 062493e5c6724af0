# DINOv2's augmentations, in the order in which they are applied.
_target_: multicrop

global_size: null # pixels; null is the model's own size, up to 224
global_area: [0.32, 1.0] # shares of the image
local_crops: 8
local_size: null # null is 3/7 of global_size, in whole patches
local_area: [0.05, 0.32]
frozen_size: null # a Gram or distilled teacher reads the global crops at this size, in their own colours; null is as they are
aspect: [0.75, 1.3333333333333333]
interpolation: bicubic # or bilinear

mirror: 0.5 # this, greyscale, blur and solarize are probabilities
jitter: # in random order; each factor is within 1 +- this; a hue of 1 is 360 degrees
  probability: 0.8
  brightness: 0.4
  contrast: 0.4
  saturation: 0.2
  hue: 0.1
greyscale: 0.2
blur: [0.0, 0.9, 0.5] # for the first global crop, the second, and the local ones
blur_sigma: [0.1, 2.0] # pixels, with a 9 x 9 kernel
solarize: [0.0, 0.2, 0.0]

mean: null # per channel; null is the model's own, else ImageNet's
std: null

masks:
  share: 0.5 # of a step's global crops
  ratio: [0.1, 0.5] # of such a crop's patches
  least_block: 4 # patches
  least_aspect: 0.3
  top_up: true # add single patches where blocks fall short

eval_crop: null # the centre's share of the short side; null is 0.875, or 1 for crops of up to 64 pixels
workers: null # threads per rank that decode and augment; null is this rank's share of the cores, up to 8
