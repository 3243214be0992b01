#!/bin/sh
# Trains the demo on two "nodes": network namespaces joined by a cable, with a torchrun in each. Needs root.
# The namespaces reach nothing else, so the model comes from the hub's local cache, or has random weights.
# Arguments go to the demo.
set -eu
name="sw$$"
trap 'for n in 0 1; do ip netns delete "$name-$n" 2>/dev/null || true; done' EXIT
trap 'exit 1' INT TERM
for n in 0 1; do ip netns add "$name-$n"; done
ip link add cable netns "$name-0" type veth peer name cable netns "$name-1"
for n in 0 1; do
  ip -n "$name-$n" address add "10.77.0.$((n + 1))/24" dev cable
  ip -n "$name-$n" link set cable up
  ip -n "$name-$n" link set lo up
done

node() {
  n=$1
  shift
  ip netns exec "$name-$n" env GLOO_SOCKET_IFNAME=cable HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 \
    timeout 600 "${PYTHON:-python3}" -m torch.distributed.run --nnodes 2 --node-rank "$n" --nproc-per-node 1 \
    --master-addr 10.77.0.1 --master-port 29500 -m shardwright.demo "$@"
}
node 1 "$@" &
second=$!
status=0
node 0 "$@" || status=$?
wait "$second" || status=$?
echo "Node 0 received $(ip netns exec "$name-0" awk '/cable/ { printf "%.0f", $2 / 1e6 }' /proc/net/dev) MB over the cable."
exit "$status"
