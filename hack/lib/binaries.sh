# shellcheck shell=bash
# Fetches the programs of one Kubernetes version, and CoreDNS.

get_binaries() {
  if [[ -x $BIN/kubelet ]]; then
    return
  elif [[ ${LAB_RELEASE_URL:-} ]]; then
    download_release
  else
    "$HACK/need" conda "${BIN%/bin}" "kubernetes-server=$K8S" "kubernetes-client=$K8S" coredns
  fi
  rm -f "$IMAGES/done"
}

# The folder gets its name only when all of it is there and checked.
download_release() (
  partial=$(mktemp -d "$CACHE/partial.XXXXXX")
  trap 'rm -rf "$partial"' EXIT
  install -d "$partial/bin"
  for name in kube-apiserver kube-controller-manager kube-scheduler kube-proxy kubelet kubectl kubeadm; do
    url=${LAB_RELEASE_URL%/}/$RELEASE_PATH/$name file=$partial/bin/$name
    expected=$(curl -fsSL --retry 3 "$url.sha256") || fail "cannot download $url.sha256"
    curl -fsSL --retry 3 -o "$file" "$url" || fail "cannot download $url"
    actual=$(sha256 <"$file")
    [[ $actual == "${expected:0:64}" ]] ||
      fail "wrong checksum: $url has the SHA-256 $actual, not ${expected:0:64}"
    chmod 755 "$file"
  done
  [[ -x $CACHE/coredns/bin/coredns ]] || "$HACK/need" conda "$CACHE/coredns" coredns
  cp -lL "$CACHE/coredns/bin/coredns" "$partial/bin"
  rm -rf "${BIN:?}"
  install -d "${BIN%/bin}"
  mv "$partial/bin" "$BIN"
)
