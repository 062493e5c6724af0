_target_: single
