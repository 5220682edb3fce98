# shellcheck shell=bash
# Keeps the cache in step with the scripts that fill it.

prepare() {
  "$HACK/need" apt mmdebstrap runc iproute2 procps jq curl python3
  [[ ! ${LAB_IMAGES:-} || $(given_images) ]] || fail "LAB_IMAGES is a folder of .tar files, and '$LAB_IMAGES' has none"
  locked get_binaries
  locked refresh "$CACHE/base.done" build_disks "$HACK"/lib/{apt,disk,mirror}.sh
  [[ -d $STORE ]] || rm -f "$IMAGES/done"
  locked refresh "$IMAGES/done" build_version "$HACK/lib/images.sh" "$CACHE/base.done" <(rendered_tags) <(given_images)
  locked publish_kubelet
  locked refresh "$CACHE/runtime.done" publish_runtime "$HACK/lib/runtimes.sh" "$CACHE/base.done"
}

build_version() {
  build_images
  build_image_store
}

# The subshell keeps the lock from a host that boots afterwards.
locked() {
  mkdir -p "$CACHE"
  (flock 9; "$@") 9>"$CACHE/lock"
}

# refresh MARKER BUILDER FILE...: runs BUILDER, unless MARKER holds the hash of these files.
refresh() {
  local marker=$1 builder=$2 hash
  hash=$(cat "${@:3}" | sha256)
  [[ -e $marker && $(<"$marker") == "$hash" ]] && return
  rm -f "$marker"
  "$builder"
  echo "$hash" >"$marker"
}

sha256() { sha256sum | cut -c-64; }

check_prepared() {
  [[ -s $CACHE/base.done && -s $IMAGES/done ]] ||
    fail "Kubernetes $K8S is not prepared: run 'LAB_KUBERNETES=$K8S lab prepare'"
}
