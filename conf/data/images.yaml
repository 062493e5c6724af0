_target_: images
path: null # a folder, glob, CSV manifest, tar shards, Parquet, Arrow, IDX or NPZ file, or a list of them; null takes generated patterns
limit: null # train on no more than this many images

eval_path: null # evaluate on this instead of a held-out share of path
eval_fraction: 0.1 # the share of path held out, in whole groups; 0 means none
eval_max_examples: 2000 # held-out images: the queries of k-NN and the probe; null means no cap
eval_loss_examples: null # how many of them eval/loss is computed on; null means all
bank_max_examples: 10000 # labelled training images that k-NN searches and the probe trains on; null means all
max_examples: null # another name for limit
sample: random # how the caps choose images: a fixed random sample, or the first ones

fields: # your names for a table's columns, a tar file's fields or an NPZ file's arrays, where they are not recognised
  image: null
  label: null
  group: null
encoding: null # of a manifest, such as cp1252; null detects UTF-8, UTF-16 and UTF-32; a byte-order mark overrides it

window: null # the values shown as black and white in images of over 8 bits; null is [0,65535], or [0,1] for floats
background: 255 # the grey behind transparent pixels
max_pixels: 80000000 # a larger image counts as broken
skip_broken: false # skip and count broken images instead of stopping
check_up_to: 5000 # a set of at most this many files is decoded once before training; null means any set

cache_dir: null # null means $HARNESS_CACHE, else $XDG_CACHE_HOME/lockstep, else ~/.cache/lockstep
