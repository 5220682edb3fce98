# shellcheck shell=bash
# Builds what lab hosts are made from: the host disk and the container images.

prepare() {
  mkdir -p "$CACHE"
  "$HACK/need" apt mmdebstrap runc iproute2 jq
  [[ -x $BIN/kubelet ]] ||
    "$HACK/need" conda "${BIN%/bin}" "kubernetes-server=$K8S" "kubernetes-client=$K8S" coredns
  [[ -e $CACHE/base.done ]] || build_disk
  [[ -e $CACHE/images-$K8S/done ]] || build_images
  [[ -d $CACHE/containerd-$K8S ]] || build_image_store
}

build_disk() {
  local packages=systemd,systemd-sysv,dbus,mount,procps,curl,iproute2,ethtool,iptables,nftables
  packages+=,conntrack,containerd,runc,containernetworking-plugins,cloud-init
  packages+=,etcd-server,etcd-client,busybox-static
  rm -rf --one-file-system "$BASE"
  # Ignition is only unpacked: its package would pull in an initramfs builder.
  # shellcheck disable=SC2016
  mmdebstrap --quiet --variant=apt --include="$packages" --customize-hook='chroot "$1" sh -ec "
    cd /tmp; apt-get -qq download ignition; dpkg -x ignition_*.deb unpacked
    find unpacked -type f -size +1M -exec mv -t /usr/local/bin {} +"' trixie "$BASE"
  # These units would change the real machine's kernel or take its console.
  systemctl --quiet --root "$BASE" mask systemd-sysctl systemd-binfmt systemd-modules-load \
    systemd-pstore systemd-journald-audit.socket getty@tty1 console-getty etcd \
    apt-daily.timer apt-daily-upgrade.timer fstrim.timer
  # NoCloud alone: any other data source probes a metadata address.
  printf 'datasource_list: [NoCloud]\nnetwork: {config: disabled}\npreserve_hostname: true\n' \
    >"$BASE/etc/cloud/cloud.cfg.d/90-lab.cfg"
  cat >"$BASE/etc/containerd/config.toml" <<TOML
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "registry.k8s.io/pause:3.10.1"
restrict_oom_score_adj = true
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
# A host may open few devices, so it cannot grant a privileged pod all of them.
privileged_without_host_devices = true
options.SystemdCgroup = true
TOML
  mkdir -p "$BASE/opt/cni/bin" "$BASE/lib/modules"
  cp "$BASE"/usr/lib/cni/* "$BASE/opt/cni/bin"
  echo 'nameserver 198.18.0.1' >"$BASE/etc/resolv.conf"
  : >"$BASE/etc/machine-id"
  touch "$CACHE/base.done"
}

# image NAMES ENTRYPOINT-JSON ROOT: packs ROOT as a one-layer archive, then removes ROOT.
image() {
  local name=$1 entrypoint=$2 root=$3 out
  out=$(mktemp -d)
  tar -C "$root" -cf "$out/layer.tar" .
  jq -n --argjson e "$entrypoint" --arg d "sha256:$(sha256sum <"$out/layer.tar" | cut -c-64)" \
    '{architecture: "amd64", os: "linux", rootfs: {type: "layers", diff_ids: [$d]},
      config: {Entrypoint: $e, Env: ["PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"]}}' \
    >"$out/config.json"
  jq -n --arg n "$name" '[{Config: "config.json", RepoTags: ($n | split(" ")), Layers: ["layer.tar"]}]' \
    >"$out/manifest.json"
  tar -C "$out" -cf "$CACHE/images-$K8S/${name//[\/: ]/_}.tar" manifest.json config.json layer.tar
  rm -rf "$out" "$root"
}

new_root() { local root; root=$(mktemp -d); chmod 755 "$root"; mkdir -p "$root/usr/local/bin"; echo "$root"; }

# borrow ROOT PROGRAM...: copies programs of the host disk, with their libraries.
borrow() {
  local root=$1 program file; shift
  for program; do
    for file in "$program" $(chroot "$BASE" ldd "$program" 2>/dev/null | grep -o '/[^ ]*'); do
      mkdir -p "$root${file%/*}"
      chroot "$BASE" cat "$file" >"$root$file"
      chmod 755 "$root$file"
    done
  done
}

# The images carry the upstream names. Like the upstream ones, all but busybox have no shell.
build_images() {
  local root name
  mkdir -p "$CACHE/images-$K8S"
  for name in kube-apiserver kube-controller-manager kube-scheduler kube-proxy; do
    root=$(new_root)
    cp "$BIN/$name" "$root/usr/local/bin"
    borrow "$root" /lib64/ld-linux-x86-64.so.2 /usr/lib/x86_64-linux-gnu/libc.so.6
    if [[ $name == kube-proxy ]]; then
      borrow "$root" /usr/sbin/{nft,conntrack,iptables,iptables-save,iptables-restore} \
        /usr/sbin/{ip6tables,ip6tables-save,ip6tables-restore}
      (cd "$BASE" && cp -a --parents usr/lib/x86_64-linux-gnu/{xtables,libm.so.6} "$root")
    fi
    image "registry.k8s.io/$name:v$K8S" '[]' "$root"
  done
  root=$(new_root)
  borrow "$root" /usr/bin/{etcd,etcdctl,etcdutl}
  mv "$root"/usr/bin/etcd* "$root/usr/local/bin"
  image "registry.k8s.io/etcd:3.6.5-0 registry.k8s.io/etcd:3.5.16-0" '[]' "$root"
  root=$(new_root)
  cp "$BIN/coredns" "$root"
  image registry.k8s.io/coredns/coredns:v1.12.1 '["/coredns"]' "$root"
  root=$(new_root)
  mkdir "$root/bin" "$root/tmp"
  cp "$BASE/usr/bin/busybox" "$root/bin"
  chroot "$root" /bin/busybox --install -s /bin
  # Like the real pause, it ends at once on SIGTERM.
  image "docker.io/lab/busybox:1 registry.k8s.io/pause:3.10.1" \
    '["/bin/sh", "-c", "trap exit TERM INT; sleep 2147483647 & wait"]' "$root"
  touch "$CACHE/images-$K8S/done"
}

# Importing takes ten seconds, so it is done once, on a spare host, for all later hosts to share.
build_image_store() {
  local spare=250
  destroy $spare
  make_disk $spare
  boot $spare
  load $spare
  ctl exec node$spare systemctl stop containerd
  halt $spare
  mv "$LAB/node$spare/rootfs/var/lib/containerd" "$CACHE/containerd-$K8S"
  destroy $spare
}
