# shellcheck shell=bash
# The disk of a bare host that has sshd and sudo.

build_ssh_disk() {
  local disk=$CACHE/ssh
  "$HACK/need" apt openssh-client
  copy_disk "$CACHE/bare" "$disk"
  add_packages "$disk" trixie openssh-server sudo
  # PAM would set a login id, which a container may not.
  printf 'UsePAM no\nPasswordAuthentication no\n' >"$disk/etc/ssh/sshd_config.d/lab.conf"
  # It would listen on a socket of the real machine's.
  mkdir -p "$disk/etc/systemd/system-generators"
  ln -s /dev/null "$disk/etc/systemd/system-generators/systemd-ssh-generator"
  rm "$disk"/etc/ssh/ssh_host_*
}
