# shellcheck shell=bash
# A host that is a virtual machine, in QEMU's software emulation, and is driven over SSH.

# Sets `ssh` to the command that reaches host N, through the connection that `boot` left open.
ssh_to() {
  ssh=(ip netns exec "$SWITCH" ssh -F /dev/null -T -i "$LAB/node$1/key" -S "$LAB/node$1/ssh"
    -o BatchMode=yes -o IdentitiesOnly=yes -o IdentityAgent=none -o ConnectTimeout=30 -o LogLevel=error
    -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null "root@198.18.0.$1")
}

# The subshell turns a death by signal into 128+N, as runc does. SSH would make it 255.
vm_exec() {
  local ssh
  ssh_to "$1"
  shift
  exec "${ssh[@]}" "cd /; (exec -- ${*@Q}); exit"
}

vm_boot() {
  local n=$1 dir=$LAB/node$1 ssh
  ip -n "$SWITCH" tuntap add "port$n" mode tap
  ip -n "$SWITCH" link set "port$n" master br0 up
  # A write that reached QEMU outlives it in this machine's page cache, so it need not be flushed.
  ip netns exec "$SWITCH" qemu-system-x86_64 -accel tcg,thread=multi -cpu max -smp 2 -m 4G \
    -nodefaults -display none -daemonize -pidfile "$dir/qemu.pid" -serial "file:$dir/console.log" \
    -kernel "$dir/vmlinuz" -initrd "$dir/initrd.img" -append 'console=ttyS0 quiet net.ifnames=0 mitigations=off' \
    -drive "file=$dir/disk.img,format=raw,if=virtio,cache=unsafe" -device virtio-rng-pci \
    -netdev "tap,id=lab,ifname=port$n,script=no,downscript=no" \
    -device "virtio-net-pci,netdev=lab,romfile=,mac=02:00:00:00:00:$(printf %02x "$n")" </dev/null
  ssh_to "$n"
  await "$n" 600 "${ssh[@]}" -MfN
}

vm_halt() {
  local dir=$LAB/node$1 pid ssh
  ssh_to "$1"
  "${ssh[@]}" -O exit 2>/dev/null || true
  pid=$(cat "$dir/qemu.pid" 2>/dev/null) || return 0
  # The number may be another process's by now.
  if grep -qsF "$dir/qemu.pid" "/proc/$pid/cmdline"; then
    kill -KILL "$pid"
    # Its last thread holds the disk's lock.
    while [[ $(ps -L -o state= -p "$pid") == *[RSD]* ]]; do sleep 0.1; done
  fi
  rm -f "$dir/qemu.pid" "$dir/ssh"
}
