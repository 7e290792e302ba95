#!/usr/bin/env bash
# One sweep on a Ray that lives as long as the allocation. Submit it from a checkout that the nodes share.
#SBATCH --job-name=vrepro
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=07:00:00
set -euo pipefail
export PATH="$PWD/.venv/bin:$PATH"
RAY_AUTH_TOKEN=$(openssl rand -hex 32)
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
head=$(getent ahostsv4 "${nodes[0]}" | awk 'NR == 1 {print $1}')

role="head"
for node in "${nodes[@]}"; do
  # Slurm names the GPUs in ROCR_VISIBLE_DEVICES, which Ray refuses; the whole node is ours anyway.
  srun --nodes=1 --ntasks=1 --overlap --nodelist="$node" \
    env -u ROCR_VISIBLE_DEVICES bash examples/cluster/bare-metal.sh "$role" "$head" &
  role="worker"
done

address="http://$head:8265"
for _ in $(seq 60); do
  sleep 5
  up=$(vrepro jobs --address "$address" --json | grep -c '"free_gpus"' || true)
  if [ "$up" = "${#nodes[@]}" ]; then break; fi
done
if [ "$up" != "${#nodes[@]}" ]; then echo "only $up of ${#nodes[@]} nodes joined Ray" >&2; exit 125; fi
vrepro doctor --address "$address"
vrepro sweep --tag headline --tag probe --address "$address" --max-time 6h
