#!/bin/sh
# Fetches bootkube if the image lacks it, and runs it with the arguments of this script.
# systemd runs it until it succeeds, so every step may be cut short and is safe to repeat.
set -eu
cd /etc/bootkube
# shellcheck source=/dev/null
. ./boot.env
PATH=$PATH:/opt/bin

# The unit does not try again after this status. bootkube too gives it for a wrong checksum.
BOOTKUBE_HOPELESS=65
export BOOTKUBE_HOPELESS http_proxy https_proxy no_proxy

# fail STATUS CAUSE CURE
fail() {
  printf 'error: %s\nhint: %s\n' "$2" "$3" >&2
  exit "$1"
}

# download URL SHA256 FILE. A query may be a signature, so it stays out of the log.
download() {
  echo "downloading ${1%%\?*}"
  curl -fsSLg --connect-timeout 30 --speed-time 60 -o "$3.part" "$1" ||
    fail 1 "cannot download ${1%%\?*}" "check that this host can reach it"
  found=$(sha256sum <"$3.part" | head -c 64)
  if [ "$found" != "$2" ]; then
    rm "$3.part"
    fail $BOOTKUBE_HOPELESS "wrong checksum: ${1%%\?*} has the SHA-256 $found, not $2" \
      "correct the file, or the checksum in boot.env, and restart bootkube-boot"
  fi
  sync
  mv "$3.part" "$3"
}

fetch_bootkube() {
  [ "$BOOTKUBE_URL" ] || fail $BOOTKUBE_HOPELESS "this host has no bootkube" "give --bootkube-url"
  # Flatcar's /usr is read-only.
  bin=/usr/local/bin
  [ -w $bin ] || bin=/opt/bin
  mkdir -p $bin
  download "$BOOTKUBE_URL" "$BOOTKUBE_SHA256" $bin/.bootkube
  chmod 755 $bin/.bootkube
  mv $bin/.bootkube $bin/bootkube
}

unpack_assets() {
  if [ "${ASSETS_URL-}" ]; then download "$ASSETS_URL" "$ASSETS_SHA256" assets.tgz; fi
  mkdir -p assets.part
  chmod 700 assets.part
  tar -xzmf assets.tgz -C assets.part
  sync
  mv assets.part assets
}

if [ ! -e finished ]; then
  command -v bootkube >/dev/null || fetch_bootkube
  [ -z "${METADATA-}" ] || bootkube metadata-guard --address "$METADATA"
  # They are unpacked once, so that a correction made on the host counts at the next try.
  [ -d assets ] || unpack_assets
  bootkube "$@" --kubelet-version "$KUBELET_VERSION" --pause-image "$PAUSE_IMAGE" ${MIRROR:+--mirror "$MIRROR"} \
    ${KUBELET_SHA256:+--kubelet-sha256 "$KUBELET_SHA256"} ${CNI_SHA256:+--cni-sha256 "$CNI_SHA256"}
  touch finished
  sync
fi
# The unit runs only while boot.env is there, so that goes last.
rm -rf assets* boot.env
