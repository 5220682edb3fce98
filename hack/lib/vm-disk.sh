# shellcheck shell=bash
# Builds a virtual machine's disk: the bare one, with a kernel and what real hardware needs.

prepare_vm() {
  [[ $ARCH == amd64 ]] || fail "a vm host needs an x86-64 machine"
  "$HACK/need" apt qemu-system-x86 openssh-client e2fsprogs xz-utils
  locked refresh "$CACHE/vm.done" build_vm_disk "$HACK/lib/vm-disk.sh" "$CACHE/base.done"
}

build_vm_disk() {
  local disk=$CACHE/vm
  copy_disk "$CACHE/bare" "$disk"
  add_packages "$disk" trixie udev kmod apparmor openssh-server
  add_kernel "$disk"
  systemctl --quiet --root "$disk" unmask "${MACHINE_UNITS[@]}"
  systemctl --quiet --root "$disk" enable systemd-networkd systemd-resolved
  # These only burn emulated CPU.
  systemctl --quiet --root "$disk" mask serial-getty@ttyS0 getty-static dpkg-db-backup.timer \
    systemd-networkd-wait-online ldconfig systemd-hwdb-update systemd-journal-catalog-update
  mkdir -p "$disk/etc/systemd/system-generators"
  ln -s /dev/null "$disk/etc/systemd/system-generators/cloud-init-generator"
  ln -s /dev/null "$disk/etc/systemd/system-generators/systemd-ssh-generator"
  # So do a hundred profiles of programs that are not installed. runc may be.
  find "$disk/etc/apparmor.d" -maxdepth 1 -type f ! -name runc ! -name unprivileged_userns -delete
  printf 'UsePAM no\nPasswordAuthentication no\nMaxSessions 100\n' >"$disk/etc/ssh/sshd_config.d/lab.conf"
  ln -sf ../run/systemd/resolve/stub-resolv.conf "$disk/etc/resolv.conf"
}

# The kernel is only unpacked. An initramfs that just mounts the disk is quicker to build and to boot.
add_kernel() {
  local disk=$1 packages=$1/tmp/packages initrd=$1/tmp/initrd version module
  download_packages "$disk" trixie "$packages" "linux-image-$ARCH"
  dpkg-deb --fsys-tarfile "$packages"/linux-image-[0-9]*.deb | tar -C "$disk" --keep-directory-symlink -x
  version=$(ls "$disk/usr/lib/modules")
  chroot "$disk" depmod "$version"
  mv "$disk/boot/vmlinuz-$version" "$disk/boot/vmlinuz"
  mkdir -p "$initrd"/{dev,root}
  cp "$disk/usr/bin/busybox" "$initrd"
  {
    echo '#!/busybox sh'
    chroot "$disk" modprobe -S "$version" --all --show-depends virtio_pci virtio_blk crc32c ext4 |
      awk '$1 == "insmod" && !seen[$2]++ {print $2}' | while read -r module; do
      xz -dc "$disk$module" >"$initrd/$(basename "$module" .xz)"
      echo "/busybox insmod /$(basename "$module" .xz)"
    done
    echo '/busybox mount -t devtmpfs dev /dev'
    echo '/busybox mount -t ext4 /dev/vda /root'
    echo 'exec /busybox switch_root /root /sbin/init'
  } >"$initrd/init"
  chmod +x "$initrd/init"
  (cd "$initrd" && find . | ./busybox cpio -o -H newc 2>/dev/null) >"$disk/boot/initrd.img"
  rm -r "$packages" "$initrd"
}

# Gives host N its addresses and a key, and turns its folder into a disk image.
make_vm() {
  local n=$1 dir=$LAB/node$1 root=$LAB/node$1/rootfs
  cat >"$root/etc/systemd/network/10-lab.network" <<NETWORK
[Match]
Name=eth0
[Network]
Address=198.18.0.$n/24
Address=fd00:18::$n/64
Gateway=198.18.0.1
Gateway=fd00:18::1
DNS=198.18.0.1
IPv6AcceptRA=no
NETWORK
  ssh-keygen -q -t ed25519 -N '' -C lab -f "$dir/key"
  install -D -m 600 "$dir/key.pub" "$root/root/.ssh/authorized_keys"
  mv "$root"/boot/{vmlinuz,initrd.img} "$dir"
  mke2fs -q -t ext4 -E lazy_itable_init=0 -d "$root" "$dir/disk.img" 16G >/dev/null
  rm -rf --one-file-system "$root"
}
