#!/usr/bin/env bash
# Usage: scripts/lib/install-cuda.sh FOLDER
# Makes FOLDER as much of a CUDA toolkit as the build needs, from NVIDIA's wheels. The release
# workflow uses it, because NVIDIA's images have a glibc too new for the portable packages.
set -euo pipefail
toolkit=$(realpath -m "${1:?usage: scripts/lib/install-cuda.sh FOLDER}")
# shellcheck source=scripts/lib/packages.sh
source "$(dirname "$0")/packages.sh"

[[ ! -e $toolkit ]] || die "$toolkit exists already"
need_packages python3 python3-pip
wheels=$(mktemp -d)
trap 'rm -rf "$wheels"' EXIT
/usr/bin/python3 -m pip install -q --no-cache-dir --no-deps --target "$wheels" \
  -r tools/requirements-cuda.txt

mv "$wheels/nvidia/cu13" "$toolkit"
cp -r "$wheels"/nvidia/nccl/{include,lib} "$toolkit"
mkdir "$toolkit/dist-info" # cmake/Licences.cmake looks here.
mv "$wheels"/*.dist-info "$toolkit/dist-info"

# A wheel cannot hold the links by which nvcc and CMake find the libraries.
ln -s lib "$toolkit/lib64"
for library in "$toolkit"/lib/*.so.*; do ln -sf "${library##*/}" "${library%.so.*}.so"; done
