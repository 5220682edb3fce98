# shellcheck shell=bash
# The hosts' network, and the servers that this machine can run on it.

make_network() {
  ip netns add "$SWITCH"
  # Left alone, a bridge takes the lowest address of its ports, and hosts would keep the old one.
  ip -n "$SWITCH" link add br0 address 02:00:00:00:00:01 type bridge
  ip -n "$SWITCH" addr add 198.18.0.1/24 dev br0
  ip -n "$SWITCH" addr add fd00:18::1/64 dev br0 nodad
  ip -n "$SWITCH" link set br0 up
  ip -n "$SWITCH" link set lo up
}

# A server and a host may both be started first.
network() (
  flock 9
  [[ -e /run/netns/$SWITCH ]] || make_network
) 9>"/run/$SWITCH.lock"

# This and the servers take the shell's place, so that killing its process ends them.
outside() {
  network
  exec ip netns exec "$SWITCH" "$@"
}

serve_mirror() {
  check_prepared
  outside python3 -m http.server --bind 198.18.0.1 --directory "$MIRROR" 8000
}

# serve_dns NAME=ADDRESS...
serve_dns() {
  local record records=
  check_prepared
  for record; do
    [[ $record =~ ^([A-Za-z0-9._-]+)=([0-9A-Fa-f.:]+)$ ]] || fail "a record is NAME=ADDRESS, not '$record'"
    records+="${BASH_REMATCH[2]} ${BASH_REMATCH[1]}"$'\n'
  done
  outside "$BIN/coredns" -quiet -conf /dev/stdin <<COREFILE
. {
  bind 198.18.0.1
  hosts /dev/null {
    $records
    ttl 5
  }
}
COREFILE
}
