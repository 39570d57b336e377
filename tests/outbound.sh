#!/usr/bin/env bash
# Runs the end-to-end test in a network namespace that has only loopback, records every connection and datagram of
# all its processes, and fails if any is addressed elsewhere or to a name server. Needs root, strace and iproute2,
# and the models cached by an earlier `make test`.
set -euo pipefail
cd "$(dirname "$0")/.."
trace=$(mktemp)
trap 'rm -f "$trace"' EXIT

unshare --net sh -c "ip link set lo up && strace -f --seccomp-bpf -qq -o $trace -e trace=connect,sendto,sendmsg,sendmmsg \
    -e signal=none -s 0 .venv/bin/pytest -q tests/simulations/federations -k three_sites"

addressed=$(grep -c 'sa_family=AF_INET' "$trace")
if grep 'sa_family=AF_INET' "$trace" | grep -Ev '"127\.0\.0\.1"|"::1"' || grep -E 'htons\(53\)|systemd/resolve' "$trace"; then
    echo "The calls above left loopback, or looked up a name." >&2
    exit 1
fi
echo "$addressed connections and datagrams, all on loopback, and no name look-up."
