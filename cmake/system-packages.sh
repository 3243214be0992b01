#!/bin/sh
# Installs the Debian packages that the tests and the planner use, where they are missing and this user may.
# The core builds without them, so a failure here is reported and passed over.
missing=""
[ -e /usr/include/gtest/gtest.h ] || missing="$missing libgtest-dev"
[ -e /usr/include/nlohmann/json.hpp ] || missing="$missing nlohmann-json3-dev"
[ -z "$missing" ] && exit 0
if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
  # shellcheck disable=SC2086
  apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq $missing >/dev/null && exit 0
fi
echo "Some parts will be left out. To get them, run: sudo apt-get install$missing" >&2
