# shellcheck shell=bash
# Debian's docker-registry, with the lab's images.

REGISTRY=$CACHE/registry

fill_registry() {
  local archive name pid address=127.0.0.1:5099
  "$HACK/need" apt skopeo
  [[ -d $REGISTRY/usr ]] || unpack_package trixie docker-registry "$REGISTRY"
  echo "{version: 0.1, log: {level: error, accesslog: {disabled: true}}, storage: {filesystem: {rootdirectory: $REGISTRY/data}}}" >"$REGISTRY/config.yml"
  REGISTRY_HTTP_ADDR=$address OTEL_TRACES_EXPORTER=none "$REGISTRY/usr/bin/docker-registry" serve "$REGISTRY/config.yml" &>"$REGISTRY/log" &
  pid=$!
  curl -fso /dev/null --noproxy '*' --retry 20 --retry-delay 1 --retry-connrefused "http://$address/v2/"
  for archive in "$IMAGES"/*.tar; do
    for name in $(tar -xOf "$archive" manifest.json | jq -r '.[0].RepoTags[]'); do
      no_proxy=127.0.0.1 skopeo --insecure-policy copy -q --dest-tls-verify=false --dest-compress-level 1 \
        "docker-archive:$archive:@0" "docker://$address/${name#*/}" || { kill $pid; fail "cannot push $name"; }
    done
  done
  kill $pid
}

prepare_registry() {
  check_prepared
  locked refresh "$IMAGES/pushed" fill_registry "$HACK/lib/registry.sh" "$IMAGES/done"
}

# serve_registry FOLDER: the folder has registry.crt, registry.key and htpasswd, which is read again if it changes.
serve_registry() {
  export REGISTRY_HTTP_ADDR=198.18.0.1:5000 OTEL_TRACES_EXPORTER=none
  export REGISTRY_HTTP_TLS_CERTIFICATE=$1/registry.crt REGISTRY_HTTP_TLS_KEY=$1/registry.key
  export REGISTRY_AUTH=htpasswd REGISTRY_AUTH_HTPASSWD_REALM=lab REGISTRY_AUTH_HTPASSWD_PATH=$1/htpasswd
  outside "$REGISTRY/usr/bin/docker-registry" serve "$REGISTRY/config.yml"
}
