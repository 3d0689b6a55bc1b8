#!/usr/bin/env bash
# Runs a command in namespaces of its own, where the system allows that, and plainly elsewhere.
# MPI and Gloo listen on every interface, and inside there is only loopback. No process outlives the command.
set -euo pipefail
namespaces=(unshare --net --pid --fork --mount-proc --kill-child)
if command -v ip >/dev/null && "${namespaces[@]}" true 2>/dev/null; then
    # Open MPI names its files by mpirun's process id, which is the same in each such namespace.
    export OMPI_MCA_orte_tmpdir_base=/dev/shm PRTE_MCA_prte_tmpdir_base=/dev/shm
    exec "${namespaces[@]}" bash -c 'ip link set lo up && mount -t tmpfs tmpfs /dev/shm && setsid --wait "$@"; exit $?' isolate "$@"
fi
exec "$@"
