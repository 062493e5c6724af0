_target_: packed
max_tokens: 2048 # per forward pass
fixed_length: false # pad every row to max_tokens, so that train.compile sees one shape
