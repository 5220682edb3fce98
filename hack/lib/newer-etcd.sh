# shellcheck shell=bash
# An image of the etcd in Debian's testing suite, to upgrade to.

# Prints the name of the image in $CACHE/newer-etcd/image.tar.
newer_etcd() {
  check_prepared
  locked refresh "$CACHE/newer-etcd.done" build_newer_etcd "$CACHE/base.done" "$HACK/lib/newer-etcd.sh" >&2
  cat "$CACHE/newer-etcd/name"
}

build_newer_etcd() {
  local IMAGES=$CACHE/newer-etcd root name
  local BASE=$IMAGES/disk
  rm -rf --one-file-system "$IMAGES"
  mkdir "$IMAGES"
  copy_disk "$CACHE/debian" "$BASE"
  add_packages "$BASE" forky etcd-server etcd-client
  name=registry.k8s.io/etcd:$(chroot "$BASE" etcd --version | sed -n 's/^etcd Version: //p')-0
  root=$(new_root)
  borrow "$root" /usr/bin/{etcd,etcdctl,etcdutl}
  mv "$root"/usr/bin/etcd* "$root/usr/local/bin"
  # It must not take the rendered tag from the usual image.
  # shellcheck disable=SC2317 # image calls it
  (rendered_tags() { :; } && image "$name" '[]' "$root")
  mv "$IMAGES"/*.tar "$IMAGES/image.tar"
  rm -rf --one-file-system "$BASE"
  echo "$name" >"$IMAGES/name"
}
