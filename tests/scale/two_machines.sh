#!/bin/sh
# Runs its arguments under torchrun on two "machines": network namespaces that only a veth pair joins.
# It must itself run in a new one, as under `unshare --map-root-user --net`.
set -e
export PATH="$PATH:/usr/sbin"
unshare --net sleep 600 &
other=$!
trap 'kill $other' EXIT
while [ "$(readlink /proc/$other/ns/net)" = "$(readlink /proc/$$/ns/net)" ]; do sleep 0.1; done
ip link add wire0 type veth peer name wire1 netns $other

machine() {
    number=$1 owner=$2
    shift 2
    nsenter --net=/proc/$owner/ns/net sh -ec "
        ip link set lo up; ip address add 10.77.0.$((number + 1))/24 dev wire$number
        ip link set wire$number up"
    GLOO_SOCKET_IFNAME=wire$number nsenter --net=/proc/$owner/ns/net torchrun --nnodes 2 \
        --node-rank $number --master-addr 10.77.0.1 --master-port 29500 --no-python "$@"
}
machine 1 $other "$@" &
second=$!
machine 0 $$ "$@"
wait $second
