# shellcheck shell=bash
# Adds Debian's packages to a disk. This machine's apt downloads them, as a disk knows only the mirror.

ARCHIVE=http://deb.debian.org/debian

# download_packages DISK SUITE FOLDER PACKAGE...: fills FOLDER with what DISK lacks to have them.
download_packages() {
  local disk=$1 suite=$2 folder=$3 state=$CACHE/apt-$2
  mkdir -p "$state/lists/partial" "$folder/partial"
  echo "deb [signed-by=$disk/usr/share/keyrings/debian-archive-keyring.gpg] $ARCHIVE $suite main" >"$state/sources.list"
  local apt=(apt-get -qq -o APT::Sandbox::User=root -o Acquire::Languages=none -o Acquire::Retries=3
    -o "Dir::State=$state" -o "Dir::State::status=$disk/var/lib/dpkg/status"
    -o "Dir::Cache=$state" -o "Dir::Cache::archives=$folder"
    -o "Dir::Etc::SourceList=$state/sources.list" -o Dir::Etc::SourceParts=/dev/null
    -o Dir::Etc::Preferences=/dev/null -o Dir::Etc::PreferencesParts=/dev/null)
  "${apt[@]}" update --error-on=any
  "${apt[@]}" install --download-only --no-install-recommends "${@:4}"
  rm -r "$folder/partial" "$folder/lock"
}

# add_packages DISK SUITE PACKAGE...
add_packages() {
  local disk=$1 log=$CACHE/apt.log
  download_packages "$disk" "$2" "$disk/tmp/packages" "${@:3}"
  # Services are enabled, but must not start on this machine.
  install /dev/stdin "$disk/usr/sbin/policy-rc.d" <<<$'#!/bin/sh\nexit 101'
  unshare --net --pid --fork --mount-proc="$disk/proc" chroot "$disk" \
    env -i PATH=/usr/sbin:/usr/bin DEBIAN_FRONTEND=noninteractive \
    sh -c 'apt-get -y -o Dpkg::Use-Pty=0 -o Dpkg::Options::=--force-unsafe-io install /tmp/packages/*.deb' \
    </dev/null >"$log" 2>&1 || fail "cannot install ${*:3}: see $log"
  rm -r "$disk/usr/sbin/policy-rc.d" "$disk/tmp/packages"
}
