straggler:
  enabled: true
  level: 2 # 0 is off, 1 times the step, 2 its sections too
  interval: 50 # steps between reports
  warmup: 3 # first steps left out of the timings
  threshold: 0.1 # fraction of a step by which a rank must be slower than its peers
  action: alert # on a confirmed straggler: alert, trace, rebalance or stop
  scores: # a score below its threshold is flagged
    device_relative: 0.75
    device_individual: 0.75
    section_relative: 0.75
    section_individual: 0.75
gc:
  every: null # steps between collections on all ranks at once; null leaves it to Python
dep_gen:
  enabled: false
  step: 3 # DDP rebuilds its buckets during the first two steps
scope_stats:
  enabled: false
  steps: [1, 4] # the first step builds the optimiser's state
profiler:
  enabled: false
  steps: [5]
phases:
  enabled: true
memory: # a curve per rank, a warning on steady growth, and the peak by category
  enabled: true
live_page: # refresh report.html while the run goes on
  enabled: true
indices:
  enabled: true
watchdog:
  enabled: true
  timeout: 300 # seconds without progress in a step before a hang report
  patience: 1800 # the same for start-up, compiling, saving and the end of an evaluation
fault: # fault injection (a drill)
  kind: null # device, slow, data, gc, work or link from `step` on; hang, crash, kill or nan at `step`
  rank: 0 # or all
  step: 1
  size: null # extra seconds per step, or for link per collective; for slow and work, a factor; for nan, steps
peak_tflops: null # per device, for MFU; null looks up A100, H100, H200 and B200 in bf16
