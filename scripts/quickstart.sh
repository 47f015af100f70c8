#!/usr/bin/env bash
# Sets up .venv and runs the main job. Arguments go to scripts/examples/train_ddp.py.
set -euo pipefail
caller=$PWD
cd "$(dirname "$0")/.."
root=$PWD
. scripts/environment.sh

if command -v nvidia-smi >/dev/null; then install_project nvidia; else install_project ""; fi
case " $* " in *" --model"*) install_project hf ;; esac

vcllm-comm doctor
echo
ranks=$(python -c 'import torch; print(max(2, torch.cuda.device_count()))')
cd "$caller"
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
launch=(torchrun --standalone --nproc-per-node "$ranks")

# In a network namespace of their own, two CPU ranks share a loopback of 100 Mbit/s each way.
# Cards would bypass it, and a model could not be downloaded there, so those runs are projected.
shape='PATH=$PATH:/usr/sbin:/sbin; ip link set lo up &&
  tc qdisc add dev lo root tbf rate 200mbit burst 256kb latency 400ms'
if [[ " $* " != *" --model"* && " $* " != *" --project"* ]] &&
  python -c 'import torch; exit(torch.cuda.is_available())' &&
  unshare --map-root-user --net sh -c "$shape" 2>/dev/null; then
  GLOO_SOCKET_IFNAME=lo exec unshare --map-root-user --net sh -c "$shape"' && exec "$@"' sh \
    "${launch[@]}" --local-addr 127.0.0.1 "$root/scripts/examples/train_ddp.py" --shaped 100 "$@"
fi
exec "${launch[@]}" "$root/scripts/examples/train_ddp.py" "$@"
