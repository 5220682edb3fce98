# shellcheck shell=bash
# The life of a lab host: create, boot, provision, halt, destroy.

# The prefix of the functions that run host N.
driver() { if [[ -e $LAB/node$1/disk.img ]]; then echo vm; else echo container; fi; }

# on N COMMAND...: the subshell is what the driver replaces.
on() ("$(driver "$1")_exec" "$@")

# await N SECONDS COMMAND...
await() {
  local deadline=$((SECONDS + $2))
  until "${@:3}" </dev/null &>/dev/null; do
    ((SECONDS < deadline)) || fail "node$1 did not boot: see $LAB/node$1/console.log"
    sleep 0.1
  done
}

make_disk() {
  local n=$1 root=$LAB/node$1/rootfs
  [[ ! -e $LAB/node$n ]] || fail "node$n exists: remove it with 'lab destroy $n'"
  copy_disk "$2" "$root"
  cp -lL "$BIN/kubectl" "$root/usr/local/bin"
  echo "node$n" >"$root/etc/hostname"
  printf '127.0.0.1 localhost\n::1 localhost\n198.18.0.%s node%s\n' "$n" "$n" >"$root/etc/hosts"
  : >"$root/etc/machine-id"
  rm -f "$root/var/lib/dbus/machine-id"
  touch "$root/etc/cloud/cloud-init.disabled"
  # shellcheck disable=SC2016
  printf '#!/bin/sh\n[ "$1" != reboot ] || : >%s\n' "$REBOOT_MARK" |
    install -D /dev/stdin "$root/usr/lib/systemd/system-shutdown/lab"
}

create() {
  local n=$1 kind=${2:-} root=$LAB/node$1/rootfs database
  check_prepared
  case $kind in
    '' | bare | debian) ;;
    testing) locked refresh "$CACHE/testing.done" build_testing_disk "$CACHE/base.done" ;;
    ssh) locked refresh "$CACHE/ssh.done" build_ssh_disk "$CACHE/base.done" "$HACK/lib/ssh-disk.sh" ;;
    vm) prepare_vm ;;
    *) fail "a kind is bare, ssh, debian, testing or vm, not '$kind'" ;;
  esac
  make_disk "$n" "$CACHE/${kind:-base}"
  [[ $kind ]] || cp -lL "$BIN"/{kubelet,kubeadm} "$root/usr/local/bin"
  cp -alT "$STORE" "$root/var/lib/containerd"
  # Layers never change. The databases do, so each host gets its own.
  for database in "$STORE"/*/*.db; do
    cp --remove-destination "$database" "$root/var/lib/containerd${database#"$STORE"}"
  done
  [[ $kind != ssh ]] || ssh-keygen -q -t ed25519 -N '' -C "node$n" -f "$root/etc/ssh/ssh_host_ed25519_key"
  [[ $kind != vm ]] || make_vm "$n"
  boot "$n"
}

# The last number of host N's addresses.
address_of() { cat "$LAB/node$1/address" 2>/dev/null || echo "$1"; }

# renumber N ADDRESS: as a DHCP server would, from the next boot on.
renumber() {
  check_number "${2:-}"
  [[ -d $LAB/node$1/rootfs && $(driver "$1") == container ]] || fail "node$1 is no container host"
  echo "$2" >"$LAB/node$1/address"
}

# A host's firmware and a command may both reach for its switch. Closing descriptor 8 unlocks.
power_lock() {
  exec 8>"/run/lab-node$1.lock"
  flock 8
}

power_on() {
  network
  "$(driver "$1")_boot" "$1" 8>&-
}

power_off() {
  "$(driver "$1")_halt" "$1"
  ip -n "$SWITCH" link del "port$1" 2>/dev/null || true
  # It boots with another hardware address, which the gateway would not ask for at once.
  ip -n "$SWITCH" neighbour flush to "198.18.0.$(address_of "$1")" 2>/dev/null || true
}

boot() {
  [[ -d $LAB/node$1 ]] || fail "there is no node$1: make it with 'lab create $1'"
  (power_lock "$1"; power_on "$1")
  await "$1" 120 on "$1" sh -c 'systemctl -q is-active basic.target &&
    { test -S /run/containerd/containerd.sock || ! systemctl -q is-enabled containerd; }'
}

halt() (
  power_lock "$1"
  power_off "$1"
)

provision() {
  local n=$1 config=$2 seed=/var/lib/cloud/seed/nocloud
  [[ $(driver "$n") == container ]] || fail "only a container host can be provisioned"
  if jq -e .ignition "$config" >/dev/null 2>&1; then
    put "$n" "$config" /run/config.ign
    # Ignition insists on SELinux relabelling, which this disk has no use for.
    # shellcheck disable=SC2016
    on "$n" sh -ec 'mkdir -p /run/sysroot /run/stubs /etc/selinux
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
    on "$n" sh -ec "echo instance-id: node$n >$seed/meta-data; rm -f /etc/cloud/cloud-init.disabled"
  fi
  halt "$n"
  boot "$n"
}

load() {
  local archive folder=${2:+$CACHE/images-$2}
  for archive in "${folder:-$IMAGES}"/*.tar; do
    on "$1" ctr -n k8s.io images import - <"$archive" >/dev/null
  done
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
    tar -C "$2" -cf - . | on "$1" sh -c 'mkdir -p "$0" && tar -C "$0" -xf -' "$3"
  else
    on "$1" install -D -m "$(stat -Lc %a "$2")" /dev/stdin "$3" < <(cat "$2")
  fi
}
