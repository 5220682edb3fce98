# shellcheck shell=bash
# A host that is a runc container.
#
# It cannot load modules, and the systemd units that would change the kernel are masked. So is
# /proc/sysrq-trigger, which is untested, as the lab has run only on a kernel without that file.
# Its cgroup is below its creator's, whose limits therefore apply.

# A host's systemd leaves this file if it shuts down for a reboot.
REBOOT_MARK=/var/lib/lab-reboot

ctl() { runc --root "$LAB/runc" "$@"; }

container_exec() { exec runc --root "$LAB/runc" exec "node$1" "${@:2}"; }

# What a host runs before systemd. Of /proc/sys, only its own network's settings stay writable.
# The kubelet insists on writing six machine-wide ones, so plain files stand in for those, and for the boot id.
# shellcheck disable=SC2016
INIT='set -e
mount --bind /proc/sys /proc/sys
mount --bind /proc/sys/net /proc/sys/net
for key in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops \
    kernel/keys/root_maxkeys kernel/keys/root_maxbytes; do
  cat /proc/sys/$key >/run/sysctl-${key##*/}
  mount --bind /run/sysctl-${key##*/} /proc/sys/$key
done
cat /proc/sys/kernel/random/uuid >/run/boot_id
mount --bind /run/boot_id /proc/sys/kernel/random/boot_id
mount -o remount,bind,ro /proc/sys
mount --make-rshared /
exec /sbin/init'

spec() {
  local n=$1 caps
  # Without CAP_SYS_BOOT no host can reboot the machine. Its systemd only exits.
  caps=$(printf 'CAP_%s\n' CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID \
    SETPCAP LINUX_IMMUTABLE NET_BIND_SERVICE NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER \
    SYS_CHROOT SYS_PTRACE SYS_ADMIN SYS_NICE MKNOD LEASE AUDIT_WRITE SETFCAP SYSLOG BPF |
    jq -Rn '[inputs]')
  # runc adds the harmless devices (null, zero, random, ptys) to the one that the kubelet reads.
  jq -n --arg n "$n" --arg init "$INIT" --argjson caps "$caps" '{
    ociVersion: "1.0.2", hostname: "node\($n)", root: {path: "rootfs"},
    process: {user: {uid: 0, gid: 0}, args: ["/bin/sh", "-c", $init], cwd: "/",
      env: ["container=oci", "PATH=/usr/local/bin:/usr/sbin:/usr/bin"],
      capabilities: {bounding: $caps, effective: $caps, permitted: $caps}},
    mounts: [
      {destination: "/proc", type: "proc", source: "proc"},
      {destination: "/sys", type: "sysfs", source: "sysfs", options: ["ro"]},
      {destination: "/sys/fs/cgroup", type: "cgroup", source: "cgroup", options: ["rw"]},
      {destination: "/dev", type: "tmpfs", source: "tmpfs", options: ["mode=755"]},
      {destination: "/dev/pts", type: "devpts", source: "devpts", options: ["newinstance", "ptmxmode=0666"]},
      {destination: "/dev/kmsg", type: "bind", source: "/dev/kmsg", options: ["bind", "ro"]},
      {destination: "/run", type: "tmpfs", source: "tmpfs", options: ["mode=755"]}],
    linux: {cgroupsPath: "lab-node\($n)",
      maskedPaths: ["/proc/sysrq-trigger"],
      resources: {devices: [{allow: false, access: "rwm"},
        {allow: true, type: "c", major: 1, minor: 11, access: "r"}]},
      namespaces: [{type: "pid"}, {type: "ipc"}, {type: "uts"}, {type: "mount"}, {type: "cgroup"},
        {type: "network", path: "/run/netns/lab-node\($n)"}]}}'
}

container_boot() {
  local n=$1 dir=$LAB/node$1 ns=lab-node$1 address
  address=$(address_of "$n")
  ip netns add "$ns"
  # A new namespace may inherit these from the machine.
  ip netns exec "$ns" sysctl -qw net.ipv{4,6}.conf.{all,default}.forwarding=0
  ip -n "$SWITCH" link add "port$n" master br0 up type veth peer eth0 netns "$ns"
  ip -n "$ns" addr add "198.18.0.$address/24" dev eth0
  ip -n "$ns" addr add "fd00:18::$address/64" dev eth0 nodad
  ip -n "$ns" link set lo up
  ip -n "$ns" link set eth0 up
  ip -n "$ns" route add default via 198.18.0.1
  ip -n "$ns" -6 route add default via fd00:18::1
  spec "$n" >"$dir/config.json"
  rm -f "$dir/rootfs$REBOOT_MARK"
  ctl run --detach --pid-file "$dir/init.pid" --bundle "$dir" "node$n" </dev/null >"$dir/console.log" 2>&1
  setsid --fork "$HACK/lab" firmware "$n" "$(<"$dir/init.pid")" </dev/null &>>"$dir/console.log"
}

# firmware N PID: once the host has shut itself down, powers it off, and on again if it asked for that.
firmware() {
  local dir=$LAB/node$1
  pidwait --pidfile "$dir/init.pid" || [[ ! -d /proc/$2 ]]
  power_lock "$1"
  [[ $(cat "$dir/init.pid" 2>/dev/null) == "$2" ]] || return 0
  power_off "$1"
  [[ ! -e $dir/rootfs$REBOOT_MARK ]] || power_on "$1"
}

# A host's own runc freezes a container while it sets it up. Under cgroup v1 no kill ends that one.
thaw() {
  local root state
  root=$(jq -r '.cgroup_paths.freezer // empty' "$LAB/runc/node$1/state.json")
  [[ -n $root ]] || return 0
  grep -rlsE 'FROZEN|FREEZING' --include freezer.state "$root" | while read -r state; do
    echo THAWED >"$state"
  done || true
}

# Killing a host's init ends every process in its PID namespace, and nothing else.
container_halt() {
  rm -f "$LAB/node$1/init.pid"
  if ctl kill "node$1" KILL 2>/dev/null; then
    for _ in {1..300}; do
      [[ $(ctl state "node$1" | jq -r .status) == stopped ]] && break
      thaw "$1"
      sleep 0.1
    done
  fi
  [[ ! -d $LAB/runc/node$1 ]] || ctl delete "node$1"
  ip netns del "lab-node$1" 2>/dev/null || true
}
