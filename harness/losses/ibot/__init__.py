"""Self-distillation on images: DINO, iBOT and KoLeo, as in DINOv2."""
