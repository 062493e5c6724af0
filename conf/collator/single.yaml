_target_: harness.data.loader_config.SingleConfig
