#!/bin/sh
# Installs the distribution's containerd, unless the image has one. $1 is the pause image.
set -eu
if command -v containerd >/dev/null; then exit; fi
echo "installing containerd"

# This comes first, so that a containerd of ours never runs without it. Debian's build
# would look for CNI plugins in /usr/lib/cni, where no pod network puts its own.
config=/etc/containerd/config.toml
mkdir -p /etc/containerd
[ -s $config ] || cat >$config <<TOML
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "$1"
cni.bin_dir = "/opt/cni/bin"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options.SystemdCgroup = true
TOML

# The portmap plugin runs iptables.
if command -v apt-get >/dev/null; then
  export DEBIAN_FRONTEND=noninteractive
  # apt refuses to work after an install that a power cut ended.
  dpkg --force-confold --configure -a
  apt-get -q update
  apt-get -qy -o Dpkg::Options::=--force-confold install containerd iptables curl
else
  dnf -y install containerd iptables
fi
systemctl enable --now containerd
