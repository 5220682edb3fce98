# shellcheck shell=bash
# Fills the folder that stands in for Debian's archive, dl.k8s.io and GitHub's releases.

# A flat apt repository of these packages, and of all that a bare host needs for them.
publish_packages() {
  local folder=$MIRROR/apt file
  rm -rf "$folder"
  download_packages "$CACHE/bare" trixie "$folder" "$@"
  for file in "$folder"/*.deb; do
    # apt spells an epoch's colon as %3a, which a URL would decode.
    [[ $file != *%3a* ]] || { mv "$file" "${file/\%3a/_}"; file=${file/\%3a/_}; }
    dpkg-deb --field "$file"
    printf 'Filename: %s\nSize: %s\nSHA256: %s\n\n' "${file##*/}" "$(stat -c %s "$file")" "$(sha256 <"$file")"
  done >"$folder/Packages"
}

publish_plugins() {
  local folder=$MIRROR/containernetworking/plugins/releases/download/v1.8.0
  local name=cni-plugins-linux-$ARCH-v1.8.0.tgz
  mkdir -p "$folder"
  tar -C "$CACHE/debian/usr/lib/cni" -c ./{bridge,host-local,loopback,portmap} | gzip -1 >"$folder/$name"
  (cd "$folder" && sha256sum "$name" >"$name.sha256")
}

# Unlike the plugins' checksum, a Kubernetes release's has neither a file name nor a newline.
publish_kubelet() {
  local file=$MIRROR/$RELEASE_PATH/kubelet
  [[ $file -ef $BIN/kubelet ]] && return
  mkdir -p "${file%/*}"
  printf %s "$(sha256 <"$BIN/kubelet")" >"$file.sha256"
  ln -fL "$BIN/kubelet" "$file"
}
