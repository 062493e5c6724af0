# wandb sweep --project lockstep examples/wandb_sweep.yaml, then the `wandb agent` command that it prints.
method: bayes
metric:
  name: eval/loss
  goal: minimize
parameters:
  optim.lr:
    distribution: log_uniform_values
    min: 1.0e-4
    max: 1.0e-1
  optim.schedule:
    values: [cosine, wsd]
program: harness.train
command:
  - torchrun
  - --standalone
  - --nproc-per-node=2
  - --module
  - ${program}
  - loss=sft
  - model=tiny
  - train.steps=20
  # If the agent hands out a preempted run again, it continues.
  - resume=auto
  - hydra.run.dir=outputs/wandb-${oc.env:WANDB_SWEEP_ID}/${oc.env:WANDB_RUN_ID}
  - ${args_no_hyphens}
