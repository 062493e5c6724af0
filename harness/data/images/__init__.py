"""Images from folders, manifests, arrays and shards, and their augmentation."""
