#!/usr/bin/env bash
# Starts this machine's part of a Ray cluster, and stays in the foreground, as systemd and srun want.
#   bare-metal.sh head THIS_MACHINES_IP
#   bare-metal.sh worker HEADS_IP
# Every node and client needs the same ~/.ray/auth_token; `ray get-auth-token --generate` makes one.
set -euo pipefail
export RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
GPUS=${GPUS:-8}
ACCELERATOR=${ACCELERATOR:-AMD-Instinct-MI355X-OAM}
node=(--block --disable-usage-stats "--num-gpus=$GPUS" "--labels=ray.io/accelerator-type=$ACCELERATOR")

case ${1:-} in
  head) exec ray start "${node[@]}" --head "--node-ip-address=$2" "--dashboard-host=$2" ;;
  worker) exec ray start "${node[@]}" "--address=$2:6379" ;;
  *) echo "usage: $0 head|worker HEADS_IP" >&2; exit 2 ;;
esac
