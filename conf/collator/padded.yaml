_target_: padded
max_tokens: 2048 # per forward pass, padding included
