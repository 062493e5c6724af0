_target_: harness.data.loader_config.PaddedConfig
max_tokens: 2048 # per forward pass, padding included
