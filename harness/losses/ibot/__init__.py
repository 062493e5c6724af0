"""Self-distillation on images: DINO, iBOT, KoLeo and Gram anchoring, as in DINOv2 and DINOv3."""
