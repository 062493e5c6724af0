defaults:
  - _self_
  - data: text
  - model: smollm2
  - collator: packed
  - optim: adamw
  - adapter: none
  - diag: basic
  - parallel: ddp
  - target: local
  - loss: dspark # may change the choices and values above it
  - loader: examples
  - search: grid
  - experiment: null
  - override hydra/job_logging: none # each rank writes logs/rank<N>.log
  - override hydra/hydra_logging: none

seed: 0

loss:
  name: own # of the run's folder and its W&B job type; each loss's file sets its own

# A run folder, to continue there with its recorded config; or auto, to start or continue in hydra.run.dir.
resume: null
# A run folder, to train its recorded config again in a new one. `harness rerun` uses it.
repeat: null
# Another run's folder or checkpoint, to start from its weights at step 0, with a new optimiser.
init_from: null

# Whether importing torch loads device plug-ins such as torch_npu. null obeys TORCH_DEVICE_BACKEND_AUTOLOAD.
autoload: null

train:
  steps: ${demo:300,100} # ${demo:A,B} is explained in loss/shared/any_draft.yaml
  epochs: null # wins over steps when set
  precision: null # fp32 or bf16; null is fp32 on a CPU and bf16 on accelerators
  device: auto # or cpu, cuda, npu
  compile: false
  fast_paths: null # fused kernels, each probed against its plain form at the start; null chooses by device
  timeout: 1800 # seconds that a collective may wait for a peer
  stop_after: null # save and stop after this step; the schedules still span the full run
  skip_limit: 10 # steps in a row with a non-finite loss or gradient that are skipped; one more ends the run

checkpoint:
  every: 500 # steps between saves; the last step is saved too. 0 for none by step count
  minutes: 30 # also save when the last save is this old; null for none by the clock
  keep: 2 # the newest; the one with the best evaluation is kept too
  keep_finished: true # false deletes them, and so the optimiser state, once the run has its export

eval:
  every: ${demo:150,50} # steps; the start and the end are always evaluated, and 0 means only those

loader:
  batch_size: 8 # examples per optimiser step, over all ranks
  micro_batch_size: null # most examples per forward pass; changes memory, never the result
  shuffle: true
  prefetch: 2 # steps collated ahead, in a thread

wandb:
  mode: auto # online with credentials, else offline; or online, offline, disabled
  project: null # null obeys WANDB_PROJECT, else "lockstep"
  entity: null
  name: null # null obeys WANDB_NAME, else it is the run's folder; in a sweep, the overrides that differ
  group: null # null obeys WANDB_RUN_GROUP; in a sweep it is otherwise the sweep's folder
  tags: []
  timeout: 30 # seconds to reach the server at the start before going offline, and to upload at the end
  pictures: false # upload pictures too; they may show your own data
  artifact: false # upload export/ as a model artifact

log:
  every: 1 # steps between the rows sent to W&B, which are means over their steps; metrics.jsonl has every step

sweep:
  ranks_per_job: null # fewer than the launch has, and jobs run side by side; null is all of them
  start_method: auto # of each job's processes: fork where there is no accelerator, else spawn

observers: {} # your own, by name: +observers.NAME._target_=module.Class

hydra:
  output_subdir: null
  help:
    app_name: Lockstep
    header: |-
      Train with Lockstep. Flags go before the overrides.

        harness train loss=sft data.path=chats.jsonl           on every accelerator, or two CPU ranks
        torchrun --nproc-per-node 2 harness/train.py loss=dpo  on ranks of your choice
        harness train -m loss=dspark,domino seed=0,1           a sweep
        harness train resume=RUN                               continue a run
        harness train --help loss=ibot                         the keys of another loss
    footer: "docs/ and the comments in conf/ explain the keys. --hydra-help lists Hydra's flags."
  job:
    name: train
    chdir: false
  run:
    dir: outputs/${launch:date}/${launch:name}-${loss.name}
  sweep:
    dir: outputs/${launch:date}/${launch:name}-sweep
    subdir: ${hydra.job.num}
