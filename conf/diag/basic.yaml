straggler:
  enabled: true
  interval: 50 # steps between reports
  warmup: 3 # first steps left out of the timings
  threshold: 0.1 # share of a step by which a rank must trail its peers
phases:
  enabled: true
indices:
  enabled: true
peak_tflops: null # per device, for MFU; null knows A100, H100, H200 and B200 in bf16
