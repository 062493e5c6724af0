#!/usr/bin/env bash
# sbatch examples/slurm.sbatch experiment=dspark_qwen3_4b data.path=/shared/answers.jsonl
# Five minutes before the time limit, all ranks save and stop, and the job queues again to go on.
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

run=outputs/slurm-$SLURM_JOB_ID # on shared storage; a requeued job keeps its id
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=280 # seconds to save; torch 2.11 ignores it and gives 30

# Some versions of srun do not inherit --cpus-per-task.
srun --cpus-per-task "$SLURM_CPUS_PER_TASK" \
    .venv/bin/torchrun --nnodes "$SLURM_NNODES" --nproc-per-node gpu --max-restarts 3 \
    --rdzv-backend c10d --rdzv-endpoint "$head:29500" --rdzv-id "$SLURM_JOB_ID" \
    --signals-to-handle SIGTERM,SIGINT,SIGUSR1 \
    harness/train.py resume=auto "hydra.run.dir=$run" "$@" &
step=$!

warned=
trap 'warned=1; kill -USR1 $step' USR1 # srun hands it to each torchrun, which hands it to its ranks
wait $step
status=$?
if [[ $warned ]]; then
    wait $step # the first wait ended with the signal
    grep -q '^  "status": "finished"' "$run/run.json" || scontrol requeue "$SLURM_JOB_ID"
    exit 0
fi
exit $status
