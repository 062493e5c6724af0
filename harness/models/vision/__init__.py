"""Vision transformers: DINOv2, DINOv2 with registers, and DINOv3."""
