# A vision transformer to train from scratch, small enough for a CPU.
_target_: vit
name: builtin:vit # or a pretrained DINOv2 or DINOv3, as a Hugging Face id or a local folder, which brings its own sizes
revision: null
trust_remote_code: false
vit:
  width: 64
  depth: 3
  heads: 4
  mlp_ratio: 2
  swiglu: false
  patch_size: 8
  image_size: 32
  channels: 3 # 1 reads every image as grey
  layer_scale: 1.0 # LayerScale's initial value
  registers: 0 # learned tokens that enter no loss
  rope: false # rotary positions instead of learned ones, as in DINOv3
