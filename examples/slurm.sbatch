#!/usr/bin/env bash
# sbatch examples/slurm.sbatch experiment=dspark_qwen3_4b data.path=/shared/answers.jsonl
# Five minutes before the time limit, all ranks save and stop, and the job queues again to go on.
# When a host is confirmed slow, they save and stop too, and a new job goes on without it.
# A task is a node's torchrun, so its CPUs serve all eight ranks. --mem=0 asks for all of a node's memory.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

export RUN=${RUN:-outputs/slurm-$SLURM_JOB_ID} # on shared storage; a job that goes on inherits it
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
slow_hosts() { [[ ! -f $RUN/diag/exclude_hosts.txt ]] || cut -d . -f 1 "$RUN/diag/exclude_hosts.txt" | paste -s -d ,; }
excluded=$(slow_hosts)

export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=280 # seconds to save; torch 2.11 ignores it and gives 30

# Some versions of srun do not inherit --cpus-per-task.
srun --cpus-per-task "$SLURM_CPUS_PER_TASK" \
    .venv/bin/torchrun --nnodes "$SLURM_NNODES" --nproc-per-node gpu --max-restarts 3 \
    --rdzv-backend c10d --rdzv-endpoint "$head:29500" --rdzv-id "$SLURM_JOB_ID" \
    --signals-to-handle SIGTERM,SIGINT,SIGUSR1 \
    harness/train.py resume=auto "hydra.run.dir=$RUN" diag.straggler.action=stop "$@" &
step=$!

warned=
trap 'warned=1; kill -USR1 $step' USR1 # srun hands it to each torchrun, which hands it to its ranks
wait $step
status=$?
if [[ $warned ]]; then
    wait $step # the first wait ended with the signal
    grep -q '^  "status": "finished"' "$RUN/run.json" || scontrol requeue "$SLURM_JOB_ID"
    exit 0
fi
# torchrun turns the ranks' exit status 4 into its own 1, so a longer list of hosts has to tell.
if [[ $(slow_hosts) != "$excluded" ]]; then
    exec sbatch --exclude="$(slow_hosts)" --dependency="afterany:$SLURM_JOB_ID" "$0" "$@"
fi
exit $status
