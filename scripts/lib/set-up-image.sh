#!/usr/bin/env bash
# Run by deploy/Dockerfile in a bare image: installs the package, and makes the workers' user.
set -euo pipefail
cd "$(dirname "$0")/../.."

apt-get update -qq
DEBIAN_FRONTEND=noninteractive \
  apt-get install -qq -y --no-install-recommends ./build/packages/kvrelay_*.deb
rm -rf /var/lib/apt/lists/*

groupadd --gid 10001 kvrelay
useradd --uid 10001 --gid kvrelay --home-dir /var/cache/kvrelay --shell /usr/sbin/nologin kvrelay
# A new volume takes its owner from the folder that it covers.
install -d -o kvrelay -g kvrelay /var/cache/kvrelay /var/lib/kvrelay /etc/kvrelay/keys
