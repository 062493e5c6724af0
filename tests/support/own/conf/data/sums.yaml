_target_: parts.sums
count: 40
