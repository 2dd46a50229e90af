#!/bin/sh
# Installs the Debian packages that the tests need and those named, if any is missing and this is root.
set -eu
packages="g++ git iproute2 libgomp1 libquadmath0 openssh-client openssh-server $*"
command -v dpkg-query >/dev/null || { echo "The tests need: $packages"; exit 0; }
missing=""
for package in $packages; do
    dpkg-query -W -f '${Status}\n' "$package" 2>/dev/null | grep -q 'ok installed' || missing="$missing $package"
done
[ -n "$missing" ] || exit 0
[ "$(id -u)" = 0 ] || { echo "Some tests need: sudo apt-get install$missing"; exit 0; }
apt-get update -qq
# shellcheck disable=SC2086
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing
