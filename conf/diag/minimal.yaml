# Only the autoload record.
defaults:
  - basic
  - _self_

straggler:
  enabled: false
phases:
  enabled: false
memory:
  enabled: false
live_page:
  enabled: false
indices:
  enabled: false
watchdog:
  enabled: false
