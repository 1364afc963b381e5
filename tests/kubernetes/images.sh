# Makes the images from files, as archives in $work/images, so that nothing is pulled.

add() { install -D -m "${4:-755}" "$2" "$work/roots/$1$3"; } # IMAGE FILE PATH [MODE]

pack() { # IMAGE USER ENTRYPOINT...
  local parts=$work/roots/$1.parts architecture
  case $(uname -m) in
    x86_64) architecture=amd64 ;;
    aarch64) architecture=arm64 ;;
    *) fail "this machine is neither amd64 nor arm64" ;;
  esac
  mkdir -p "$parts" "$work/images"
  tar -cf "$parts/layer.tar" -C "$work/roots/$1" .
  printf '%s\n' "${@:3}" | jq -Rn --arg architecture "$architecture" --arg user "$2" \
    --arg layer "sha256:$(sha256sum <"$parts/layer.tar" | cut -d' ' -f1)" \
    '{os: "linux", $architecture, rootfs: {type: "layers", diff_ids: [$layer]},
      config: {User: $user, Env: ["PATH=/usr/bin"], Entrypoint: [inputs]}}' >"$parts/config.json"
  jq -n --arg tag "$1:test" '[{Config: "config.json", RepoTags: [$tag], Layers: ["layer.tar"]}]' >"$parts/manifest.json"
  tar -cf "$work/images/$1.tar" -C "$parts" manifest.json config.json layer.tar
  rm -rf "$parts" "$work/roots/$1"
}

make_images() {
  local library

  add pillion-bootstrap "$programs/pillion-bootstrap" /usr/bin/pillion-bootstrap
  pack pillion-bootstrap 65532:65532 pillion-bootstrap

  add envoy "$envoy" /usr/bin/envoy
  for library in $(ldd "$envoy" | grep -o '/[^ ]*'); do
    add envoy "$library" "$library"
  done
  pack envoy 0:0 envoy

  add web "$busybox" /usr/bin/busybox
  add web "$here/config/index.html" /www/index.html 644
  # As a first process, httpd would ignore SIGTERM and use up the pod's grace period.
  pack web 0:0 busybox sh -c 'trap exit TERM; busybox httpd -f -p 127.0.0.1:8080 -h /www & wait'

  add pause "$busybox" /usr/bin/busybox
  pack pause 65535:65535 busybox sleep 86400
}
