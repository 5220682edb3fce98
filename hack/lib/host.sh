# shellcheck shell=bash
# The life of a lab host: create, boot, provision, halt, destroy.

ctl() { runc --root "$LAB/runc" "$@"; }

network() {
  [[ -e /run/netns/$SWITCH ]] && return
  ip netns add "$SWITCH"
  ip -n "$SWITCH" link add br0 type bridge
  ip -n "$SWITCH" addr add 198.18.0.1/24 dev br0
  ip -n "$SWITCH" addr add fd00:18::1/64 dev br0 nodad
  ip -n "$SWITCH" link set br0 up
  ip -n "$SWITCH" link set lo up
}

# A disk is a plain folder: nothing is mounted outside the host, so `rm` removes it. Programs are
# hard links into the cache, which is safe as long as they are replaced and never written to.
make_disk() {
  local n=$1 root=$LAB/node$1/rootfs entry
  [[ ! -e $LAB/node$n ]] || fail "node$n exists: remove it with 'lab destroy $n'"
  mkdir -p "$root"
  for entry in "$BASE"/*; do
    case ${entry##*/} in
      usr | opt) cp -al "$entry" "$root" ;;
      dev | proc | sys) mkdir "$root/${entry##*/}" ;;
      *) cp -a "$entry" "$root" ;;
    esac
  done
  cp -lL "$BIN"/{kubelet,kubectl,kubeadm} "$root/usr/local/bin"
  echo "node$n" >"$root/etc/hostname"
  printf '127.0.0.1 localhost\n::1 localhost\n198.18.0.%s node%s\n' "$n" "$n" >"$root/etc/hosts"
  touch "$root/etc/cloud/cloud-init.disabled"
}

create() {
  local n=$1 store=$CACHE/containerd-$K8S copy=$LAB/node$1/rootfs/var/lib/containerd database
  [[ -d $store ]] || fail "Kubernetes $K8S is not prepared: run 'LAB_KUBERNETES=$K8S lab prepare'"
  make_disk "$n"
  cp -alT "$store" "$copy"
  # Layers never change. The databases do, so each host gets its own.
  for database in "$store"/*/*.db; do
    cp --remove-destination "$database" "$copy${database#"$store"}"
  done
  boot "$n"
}

provision() {
  local n=$1 config=$2 seed=/var/lib/cloud/seed/nocloud
  if jq -e .ignition "$config" >/dev/null 2>&1; then
    put "$n" "$config" /run/config.ign
    # Ignition insists on SELinux relabelling, which this disk has no use for.
    # shellcheck disable=SC2016
    ctl exec "node$n" sh -ec 'mkdir -p /run/sysroot /run/stubs /etc/selinux
      echo SELINUXTYPE=none >/etc/selinux/config
      ln -sf /bin/true /run/stubs/setfiles
      mount --rbind / /run/sysroot
      export PATH=/run/stubs:$PATH IGNITION_CONFIG_FILE=/run/config.ign
      for stage in fetch-offline fetch files; do
        ignition -platform file -stage $stage -root /run/sysroot -log-to-stdout >>/var/log/ignition.log ||
          { tail -n 3 /var/log/ignition.log >&2; exit 1; }
      done
      sed -n "s/^enable //p" /etc/systemd/system-preset/*ignition* | xargs -r systemctl -q enable'
  else
    put "$n" "$config" $seed/user-data
    ctl exec "node$n" sh -ec "echo instance-id: node$n >$seed/meta-data; rm -f /etc/cloud/cloud-init.disabled"
  fi
  halt "$n"
  boot "$n"
}

load() {
  local archive
  for archive in "$CACHE/images-${2:-$K8S}"/*.tar; do
    ctl exec "node$1" ctr -n k8s.io images import - <"$archive" >/dev/null
  done
}

# What a host runs before systemd. Of /proc/sys, only its own network's settings stay writable.
# The kubelet insists on writing six machine-wide ones, so plain files stand in for those.
# shellcheck disable=SC2016
INIT='set -e
mount --bind /proc/sys /proc/sys
mount --bind /proc/sys/net /proc/sys/net
for key in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops \
    kernel/keys/root_maxkeys kernel/keys/root_maxbytes; do
  cat /proc/sys/$key >/run/sysctl-${key##*/}
  mount --bind /run/sysctl-${key##*/} /proc/sys/$key
done
mount -o remount,bind,ro /proc/sys
mount --make-rshared /
exec /sbin/init'

spec() {
  local n=$1 caps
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

boot() {
  local n=$1 dir=$LAB/node$1 ns=lab-node$1
  [[ -d $dir ]] || fail "there is no node$n: make it with 'lab create $n'"
  network
  ip netns add "$ns"
  ip -n "$SWITCH" link add "port$n" master br0 up type veth peer eth0 netns "$ns"
  ip -n "$ns" addr add "198.18.0.$n/24" dev eth0
  ip -n "$ns" addr add "fd00:18::$n/64" dev eth0 nodad
  ip -n "$ns" link set lo up
  ip -n "$ns" link set eth0 up
  ip -n "$ns" route add default via 198.18.0.1
  ip -n "$ns" -6 route add default via fd00:18::1
  ip netns exec "$ns" sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1
  spec "$n" >"$dir/config.json"
  ctl run --detach --bundle "$dir" "node$n" </dev/null >"$dir/console.log" 2>&1
  for _ in {1..300}; do
    ctl exec "node$n" test -S /run/containerd/containerd.sock 2>/dev/null && return
    sleep 0.1
  done
  fail "node$n did not boot: see $dir/console.log"
}

# Killing a host's init ends every process in its PID namespace, and nothing else.
halt() {
  if ctl kill "node$1" KILL 2>/dev/null; then
    for _ in {1..300}; do
      [[ $(ctl state "node$1" | jq -r .status) == stopped ]] && break
      sleep 0.1
    done
  fi
  [[ ! -d $LAB/runc/node$1 ]] || ctl delete "node$1"
  ip -n "$SWITCH" link del "port$1" 2>/dev/null || true
  ip netns del "lab-node$1" 2>/dev/null || true
}

destroy() {
  local n all=("$@")
  (($#)) || for n in "$LAB"/node*; do [[ ! -d $n ]] || all+=("${n##*/node}"); done
  for n in "${all[@]}"; do
    check_number "$n"
    halt "$n"
    rm -rf --one-file-system "${LAB:?}/node$n"
  done
  (($#)) || ip netns del "$SWITCH" 2>/dev/null || true
}

put() {
  if [[ -d $2 ]]; then
    # shellcheck disable=SC2016
    tar -C "$2" -cf - . | ctl exec "node$1" sh -c 'mkdir -p "$0" && tar -C "$0" -xf -' "$3"
  else
    ctl exec "node$1" install -D -m "$(stat -Lc %a "$2")" /dev/stdin "$3" < <(cat "$2")
  fi
}
