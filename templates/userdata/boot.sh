#!/bin/sh
# Gives this host what its image lacks, and runs bootkube with the arguments of this script.
# systemd runs it until it succeeds, so every step may be cut short and is safe to repeat.
set -eu
cd /etc/bootkube
# shellcheck source=/dev/null
. ./boot.env
PATH=$PATH:/opt/bin

# The unit does not try again after this status.
HOPELESS=65

# fail STATUS CAUSE CURE
fail() {
  printf 'error: %s\nhint: %s\n' "$2" "$3" >&2
  exit "$1"
}

has() {
  command -v "$1" >/dev/null
}

# fetch URL FILE. A query may be a signature, so it stays out of the log.
fetch() {
  curl -fsSLg --connect-timeout 30 --speed-time 60 -o "$2" "$1" ||
    fail 1 "cannot download ${1%%\?*}" "check that this host can reach it"
}

# download URL SHA256 FILE. An empty SHA256 stands for the one that is published beside the URL.
download() {
  echo "downloading ${1%%\?*}"
  expected=$2
  if [ -z "$expected" ]; then
    fetch "$1.sha256" published
    expected=$(head -c 64 published)
  fi
  fetch "$1" "$3.part"
  found=$(sha256sum <"$3.part" | head -c 64)
  if [ "$found" != "$expected" ]; then
    rm "$3.part"
    fail $HOPELESS "wrong checksum: ${1%%\?*} has the SHA-256 $found, not $expected" \
      "correct the file, or the checksum in boot.env, and restart bootkube-boot"
  fi
  sync
  mv "$3.part" "$3"
}

# program NAME URL SHA256
program() {
  if has "$1"; then return; fi
  [ "$2" ] || fail $HOPELESS "this host has no $1" "give --$1-url"
  # SELinux knows a kubelet in /usr/local/bin, but Flatcar's /usr is read-only.
  bin=/usr/local/bin
  [ -w $bin ] || bin=/opt/bin
  mkdir -p $bin
  download "$2" "$3" "$bin/.$1"
  chmod 755 "$bin/.$1"
  mv "$bin/.$1" "$bin/$1"
  if has restorecon; then restorecon "$bin/$1"; fi
}

has_plugins() {
  [ -x "$1/bridge" ] && [ -x "$1/host-local" ] && [ -x "$1/portmap" ]
}

# unpack ARCHIVE FOLDER
unpack() {
  mkdir -p "$2.part"
  chmod 700 "$2.part"
  tar -xzmf "$1" -C "$2.part"
  sync
  mv "$2.part" "$2"
}

plugins() {
  if has_plugins /opt/cni/bin && [ ! -e copying ]; then return; fi
  for from in /usr/lib/cni /usr/libexec/cni cni; do
    if has_plugins "$from"; then break; fi
  done
  if [ ! -d "$from" ]; then
    download "$CNI_RELEASE/cni-plugins-linux-$arch-${CNI_RELEASE##*/}.tgz" "$CNI_SHA256" cni.tgz
    unpack cni.tgz cni
  fi
  # Half a plugin looks like a whole one.
  touch copying
  mkdir -p /opt/cni/bin
  cp -f "$from"/* /opt/cni/bin
  sync
  rm copying
}

if [ ! -e finished ]; then
  arch=$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')
  if [ -e containerd.sh ]; then sh containerd.sh "$PAUSE_IMAGE"; fi
  program bootkube "$BOOTKUBE_URL" "$BOOTKUBE_SHA256"
  program kubelet "$KUBELET_RELEASE/bin/linux/$arch/kubelet" "$KUBELET_SHA256"
  plugins
  # They are unpacked once, so that a correction made on the host counts at the next try.
  if [ ! -d assets ]; then
    if [ "${ASSETS_URL-}" ]; then download "$ASSETS_URL" "$ASSETS_SHA256" assets.tgz; fi
    unpack assets.tgz assets
  fi
  bootkube "$@"
  touch finished
  sync
fi
# The unit runs only while boot.env is there, so that goes last.
rm -rf assets* cni* published boot.env
