# shellcheck shell=bash
# Builds the disk of each kind of container host: bare, debian on top of it, and on that base and testing.

# These would change the real machine's kernel, or take a container's resolv.conf.
MACHINE_UNITS=(systemd-binfmt systemd-modules-load systemd-pstore systemd-journald-audit.socket systemd-resolved)

build_disks() {
  build_bare_disk
  publish_packages containerd iptables nftables
  copy_disk "$CACHE/bare" "$CACHE/debian"
  add_packages "$CACHE/debian" trixie containerd containernetworking-plugins
  publish_plugins
  build_base_disk
}

# A disk is a plain folder: nothing is mounted outside a host, so `rm` removes it. Programs are
# hard links, which is safe as long as they are replaced and never written to.
copy_disk() {
  local from=$1 to=$2 entry
  rm -rf --one-file-system "$to"
  mkdir -p "$to"
  for entry in "$from"/*; do
    case ${entry##*/} in
      usr | opt) cp -al "$entry" "$to" ;;
      *) cp -a "$entry" "$to" ;;
    esac
  done
}

build_bare_disk() {
  local disk=$CACHE/bare packages=systemd,systemd-sysv,dbus,mount,procps,curl,iproute2,ethtool
  packages+=,libnss-myhostname,libnss-resolve,cloud-init,etcd-client,busybox-static
  rm -rf --one-file-system "$disk"
  # Ignition is only unpacked: its package would pull in an initramfs builder.
  # shellcheck disable=SC2016
  mmdebstrap --quiet --variant=apt --include="$packages" --essential-hook='chroot "$1" sh -ec "
    cd /tmp; apt-get -qq download ignition; dpkg -x ignition_*.deb unpacked
    find unpacked -type f -size +1M -exec install -Dt /usr/local/bin {} +"' trixie "$disk" "$ARCHIVE"
  systemctl --quiet --root "$disk" mask "${MACHINE_UNITS[@]}" getty@tty1 console-getty \
    apt-daily.timer apt-daily-upgrade.timer fstrim.timer
  # NoCloud alone: any other data source probes a metadata address.
  printf 'datasource_list: [NoCloud]\nnetwork: {config: disabled}\npreserve_hostname: true\n' \
    >"$disk/etc/cloud/cloud.cfg.d/90-lab.cfg"
  echo 'deb [trusted=yes] http://198.18.0.1:8000/apt ./' >"$disk/etc/apt/sources.list"
  sed -i 's/^hosts:.*/hosts: files myhostname resolve [!UNAVAIL=return] dns/' "$disk/etc/nsswitch.conf"
  # kube-proxy mounts it.
  mkdir -p "$disk/lib/modules"
  # systemd-resolved made this a link.
  rm -f "$disk/etc/resolv.conf"
  echo 'nameserver 198.18.0.1' >"$disk/etc/resolv.conf"
}

build_base_disk() {
  copy_disk "$CACHE/debian" "$BASE"
  add_packages "$BASE" trixie iptables nftables conntrack etcd-server
  systemctl --quiet --root "$BASE" mask etcd
  cat >"$BASE/etc/containerd/config.toml" <<TOML
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "registry.k8s.io/pause:3.10.1"
cni.bin_dir = "/opt/cni/bin"
restrict_oom_score_adj = true
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
# A host may open few devices, so it cannot grant a privileged pod all of them.
privileged_without_host_devices = true
options.SystemdCgroup = true
TOML
  mkdir -p "$BASE/opt/cni/bin"
  cp "$BASE"/usr/lib/cni/* "$BASE/opt/cni/bin"
}

build_testing_disk() {
  copy_disk "$CACHE/debian" "$CACHE/testing"
  add_packages "$CACHE/testing" forky containerd
}
