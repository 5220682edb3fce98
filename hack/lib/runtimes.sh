# shellcheck shell=bash
# Publishes Debian's builds of containerd and runc, under the names of upstream's releases.

# Debian adds an epoch and a revision to upstream's version.
upstream_version() { grep -oE '[0-9]+\.[0-9]+\.[0-9]+' | sed -n 1p; }

installed_version() { dpkg-query --admindir "$CACHE/debian/var/lib/dpkg" --show "$1" | upstream_version; }

# publish_containerd ROOT VERSION: packs the programs in ROOT/usr/bin.
publish_containerd() {
  local version=$2 folder
  folder=$MIRROR/containerd/containerd/releases/download/v$version
  mkdir -p "$folder"
  tar -C "$1/usr" -c bin/{containerd,containerd-shim-runc-v2,ctr} | gzip -1 >"$folder/containerd-static-$version-linux-$ARCH.tar.gz"
}

publish_runtime() {
  rm -rf "$MIRROR"/{containerd,opencontainers} "$CACHE/newer-containerd"
  publish_containerd "$CACHE/debian" "$(installed_version containerd)"
  install -D "$CACHE/debian/usr/sbin/runc" "$MIRROR/opencontainers/runc/releases/download/v$(installed_version runc)/runc.$ARCH"
}

# unpack_package SUITE PACKAGE FOLDER: nothing is installed, so no service of it starts.
unpack_package() {
  local downloads
  downloads=$(mktemp -d)
  download_packages "$CACHE/bare" "$1" "$downloads" "$2"
  dpkg-deb -x "$downloads/$2"_*.deb "$3"
  dpkg-deb --field "$downloads/$2"_*.deb Version | upstream_version >"$3/version"
  rm -r "$downloads"
}

newer_containerd() {
  check_prepared
  [[ -d $CACHE/newer-containerd ]] || unpack_package forky containerd "$CACHE/newer-containerd" >&2
  publish_containerd "$CACHE/newer-containerd" "$(<"$CACHE/newer-containerd/version")"
  cat "$CACHE/newer-containerd/version"
}
