# shellcheck shell=bash
# Builds the container images of one Kubernetes version, and a containerd store that holds them.

# The etcd and CoreDNS images that bootkube's source names.
rendered_tags() {
  grep -rhoE '"(etcd:[0-9]|coredns/coredns:v)[[:alnum:]._-]*"' "$HACK/../src" | tr -d '"' | LC_ALL=C sort -u
}

# image NAMES ENTRYPOINT-JSON ROOT: packs ROOT as a one-layer archive, then removes ROOT.
# The image also gets each rendered tag of its repository.
image() {
  local names=$1 entrypoint=$2 root=$3 out
  out=$(mktemp -d)
  tar -C "$root" -cf "$out/layer.tar" .
  jq -n --arg arch "$ARCH" --argjson e "$entrypoint" --arg d "sha256:$(sha256 <"$out/layer.tar")" \
    '{architecture: $arch, os: "linux", rootfs: {type: "layers", diff_ids: [$d]},
      config: {Entrypoint: $e, Env: ["PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"]}}' \
    >"$out/config.json"
  jq -Rn --arg names "$names" --arg repository "${names%%:*}:" '
    [inputs | "registry.k8s.io/" + . | select(startswith($repository))] as $rendered |
    [{Config: "config.json", RepoTags: ($names | split(" ") + $rendered | unique), Layers: ["layer.tar"]}]' \
    < <(rendered_tags) >"$out/manifest.json"
  tar -C "$out" -cf "$IMAGES/${names//[\/: ]/_}.tar" manifest.json config.json layer.tar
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

# The archives in $LAB_IMAGES, each with what shows that it has changed.
given_images() {
  [[ ! ${LAB_IMAGES:-} ]] || find -L "$LAB_IMAGES" -maxdepth 1 -name '*.tar' -printf '%p %s %T@\n' | LC_ALL=C sort
}

build_images() {
  local archive
  rm -rf "$IMAGES"
  mkdir "$IMAGES"
  build_busybox
  if [[ ${LAB_IMAGES:-} ]]; then
    # These are imported after busybox, so a pause image among them takes its name back.
    for archive in "$LAB_IMAGES"/*.tar; do
      ln -s "$(readlink -f "$archive")" "$IMAGES/given_${archive##*/}"
    done
  else
    build_stand_ins
  fi
}

# They carry the upstream names. Like the upstream images, they have no shell.
build_stand_ins() {
  local root name
  for name in kube-apiserver kube-controller-manager kube-scheduler kube-proxy; do
    root=$(new_root)
    cp "$BIN/$name" "$root/usr/local/bin"
    # Some builds need the C library, which is all that `true` links to.
    borrow "$root" /usr/bin/true
    if [[ $name == kube-proxy ]]; then
      borrow "$root" /usr/sbin/{nft,conntrack,iptables,iptables-save,iptables-restore} \
        /usr/sbin/{ip6tables,ip6tables-save,ip6tables-restore}
      (cd "$BASE" && cp -a --parents usr/lib/*-linux-gnu/{xtables,libm.so.6} "$root")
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
}

build_busybox() {
  local root
  root=$(new_root)
  mkdir "$root/bin" "$root/tmp"
  cp "$BASE/usr/bin/busybox" "$root/bin"
  chroot "$root" /bin/busybox --install -s /bin
  # Like the real pause, it ends at once on SIGTERM.
  image "docker.io/lab/busybox:1 registry.k8s.io/pause:3.10.1" \
    '["/bin/sh", "-c", "trap exit TERM INT; sleep 2147483647 & wait"]' "$root"
}

# Importing takes ten seconds, so it is done once, on a spare host, for all later hosts to share.
build_image_store() {
  local spare=250
  destroy $spare
  make_disk $spare "$BASE"
  boot $spare
  load $spare
  on $spare systemctl stop containerd
  halt $spare
  rm -rf --one-file-system "$STORE"
  mv "$LAB/node$spare/rootfs/var/lib/containerd" "$STORE"
  destroy $spare
}
