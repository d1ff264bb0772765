#!/bin/sh
# Runs the rl stage three times, with its checkpoints on a small disk: the disk fills up, then the
# newest checkpoint is cut short, then it ends. For `unshare --map-root-user --mount`.
exec 2>&1
disk=.trimtab/checkpoints
mount -t tmpfs -o size=48m small $disk || exit

# Takes a pattern for the last two digits of a step.
start_until() {
    trimtab stage rl &
    stage=$!
    until ls -d $disk/rl-*/step-000000$1 >/dev/null 2>&1; do kill -0 $stage || exit; sleep 0.05; done
}

start_until '0[3-9]'
while :; do cat /dev/zero >>$disk/filler 2>/dev/null; sleep 0.005; done &
filler=$!
wait $stage && exit 1
kill $filler
wait $filler
rm $disk/filler

start_until '1?'
until [ "$(find $disk -name 'step-*' | wc -l)" = 2 ] && kill -STOP $stage &&
    [ "$(find $disk -name 'step-*' | wc -l)" = 2 ]; do kill -CONT $stage || exit; done
kill -KILL $stage
wait $stage
for newest in "$disk"/rl-*/step-*; do :; done
find "$newest" -name '*.pt' -exec truncate --size=1000 {} +

trimtab stage rl
