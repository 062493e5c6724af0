# Adds the operator graph of one step, and time and memory by scope.
defaults:
  - basic
  - _self_

dep_gen:
  enabled: true
scope_stats:
  enabled: true
