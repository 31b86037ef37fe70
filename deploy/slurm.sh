#!/usr/bin/env bash
# sbatch deploy/slurm.sh deploy/job.toml CERTIFICATES
# One allocation holds the scheduler, the job, and a worker for each task. Every node must see the data, the
# certificates from make-certificates.sh, and the environment that has bigface, which must be active.
# Where nodes cannot reach Hugging Face, export BIGFACE_MODELS: see docs/deploy.md.
#SBATCH --job-name=bigface
#SBATCH --ntasks=2
#SBATCH --cpus-per-task=2
#SBATCH --mem-per-cpu=4G
#SBATCH --time=6:15:00
set -euo pipefail
job=${1:?name the job file}
tls=${2:?name the folder of certificates}

# Another job may have a scheduler on this node.
port=$((20000 + SLURM_JOB_ID % 10000))
address=tls://$(hostname):$port
# Dask's chatter, kept out of the job's own log.
log=slurm-$SLURM_JOB_ID-dask.log

# Even with no dashboard Dask serves HTTP pages, which TLS does not protect. So they are bound to loopback.
dask scheduler --protocol tls --port "$port" \
    --tls-ca-file "$tls/scheduler/ca.pem" --tls-cert "$tls/scheduler/cert.pem" --tls-key "$tls/scheduler/key.pem" \
    --no-dashboard --dashboard-address 127.0.0.1:0 2>>"$log" &

# Half of each task's memory, since the scheduler and the job share a node with some of the workers.
srun --cpus-per-task "$SLURM_CPUS_PER_TASK" dask worker "$address" \
    --nthreads "$SLURM_CPUS_PER_TASK" --memory-limit "$((SLURM_CPUS_PER_TASK * SLURM_MEM_PER_CPU / 2))MiB" \
    --tls-ca-file "$tls/worker/ca.pem" --tls-cert "$tls/worker/cert.pem" --tls-key "$tls/worker/key.pem" \
    --no-dashboard --dashboard-address 127.0.0.1:0 2>>"$log" &

# The workers write their spill files where the job says, and a node's /tmp is its own.
export DASK_TEMPORARY_DIRECTORY=${DASK_TEMPORARY_DIRECTORY:-$PWD}

# The exit code stays that of the job.
trap 'kill %2 %1 || true; wait' EXIT
bigface run "$job" --scheduler "$address" --tls "$tls/client/ca.pem" "$tls/client/cert.pem" "$tls/client/key.pem"
