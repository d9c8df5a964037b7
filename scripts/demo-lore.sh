#!/bin/bash
# Four partitions of a job run as LORE tasks. One is dumped, and replayed elsewhere.
# Usage: demo-lore.sh MOUNTPOINT, with spillfs on PATH.
set -euo pipefail
export LC_ALL=C

mount=$(readlink -f "${1:?usage: demo-lore.sh MOUNTPOINT}")
laptop=$(mktemp -d "${TMPDIR:-/var/tmp}/spillfs-laptop.XXXXXX")
trap 'rm -rf "$laptop"' EXIT

say() { printf '\n== %s\n' "$*"; }

show() {
    echo "\$ $*"
    "$@"
}

say "Dump partition 2 of a job whose tasks sort their files in place"
mkdir "$mount/job"
cd "$mount/job"
show spillfs lore arm "$mount" --select '7[2]' --failed
for partition in 0 1 2 3; do
    rows=part-$partition
    seq $((100000 * (partition + 1))) -1 1 >"$rows"
    show spillfs lore run --id 7 --partition $partition -- sort -n -o "$rows" "$rows"
done
show spillfs lore disarm "$mount"
dump=$mount/lore/loreId-7/partition-2
show spillfs lore ls "$mount"
show spillfs lore show "$dump"

say "The task overwrote its input, but the dump has it as it was read"
show head -n 1 part-2 "$dump/input-0/job/part-2"
cmp "$dump/input-0/job/part-2" <(seq 300000 -1 1)

say "Copy the dump away, delete the job, and replay it"
cp -r "$dump" "$laptop"
cd "$laptop"
rm -r "$mount/job"
show sh partition-2/replay.sh
