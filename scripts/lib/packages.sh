# shellcheck shell=bash
# Sourced by the scripts: moves to the repository's root, and installs what is missing.

cd "$(dirname "${BASH_SOURCE[0]}")/../.." || exit
cache_dir=${XDG_CACHE_HOME:-$HOME/.cache}/kvrelay

say() { printf 'kvrelay: %s\n' "$*" >&2; }
die() {
  say "$*"
  exit 1
}

# Installs those of the named Debian or Ubuntu packages that are missing.
need_packages() {
  if ! command -v apt-get >/dev/null; then
    say "no apt-get here; assuming that the equivalents of these are installed: $*"
    return
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)); then
    command -v sudo >/dev/null || die "no sudo here; as root, run: apt-get install ${missing[*]}"
    as_root=(sudo)
  fi
  say "installing${as_root[*]:+ with sudo}: ${missing[*]}"
  # One unreachable third-party source makes the update fail; the install may still work.
  "${as_root[@]}" apt-get update -qq >&2 || true
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq -y --no-install-recommends "${missing[@]}" >/dev/null
}

need_build_packages() {
  need_packages ca-certificates ccache cmake g++ grpc-proto ninja-build pkg-config \
    libabsl-dev libboost-dev libcli11-dev libcurl4-openssl-dev libgrpc++-dev libhwy-dev \
    libpcre2-dev libprotobuf-dev libspdlog-dev libssl-dev libutf8proc-dev libxxhash-dev \
    libzmq3-dev nlohmann-json3-dev prometheus-cpp-dev protobuf-compiler protobuf-compiler-grpc \
    libedit-dev libbenchmark-dev libboost-context-dev libgmock-dev libgtest-dev librapidcheck-dev
}

# need_venv NAME REQUIREMENTS: makes $cache_dir/NAME a Python environment with those requirements.
need_venv() {
  local venv=$cache_dir/$1
  cmp -s "$2" "$venv/requirements.txt" && return
  need_packages python3 python3-venv
  say "installing $2 into $venv"
  [[ -x $venv/bin/pip ]] || /usr/bin/python3 -m venv "$venv"
  "$venv/bin/pip" install -q -r "$2" >&2
  cp "$2" "$venv/requirements.txt"
}

# need_source NAME PROJECT ENDING: fetches the release of a PyPI project that cmake/NAME/pin.txt
# names, unless $KVRELAY_<NAME>_DIR names a copy. ENDING is what follows the version in the name of
# the release's file.
need_source() {
  local name=$1 project=$2 ending=$3 version sha256
  read -r version sha256 <"cmake/$name/pin.txt"
  local copy=KVRELAY_${name^^}_DIR release=${project//-/_}-$version
  [[ -n ${!copy:-} || -d $cache_dir/$release ]] && return
  need_packages python3 python3-pip
  say "fetching $name $version into $cache_dir/$release"
  PATH=/usr/bin:$PATH python3 scripts/lib/fetch_source.py \
    "$project" "$release$ending" "$sha256" "$cache_dir/$release"
}

# Whether nvcc is in one of the places where CMake looks for it.
has_nvcc() { [[ -n ${CUDACXX:-} || -x ${CUDA_PATH:-}/bin/nvcc ]] || command -v nvcc >/dev/null; }

# configure PRESET: warnings are errors in CI.
configure() {
  need_source xgrammar xgrammar .tar.gz
  if [[ $1 == dist ]] && has_nvcc; then
    need_source flashinfer flashinfer-python -py3-none-any.whl
  fi
  local werror=OFF
  [[ ${CI:-} == true ]] && werror=ON
  cmake --preset "$1" -DKVRELAY_WERROR=$werror \
    -DKVRELAY_FLASHINFER_DIR="${KVRELAY_FLASHINFER_DIR:-}" \
    -DKVRELAY_XGRAMMAR_DIR="${KVRELAY_XGRAMMAR_DIR:-}" --log-level=WARNING >/dev/null
}

# with_fixed_addresses COMMAND...: the sanitizers of GCC 12 and 13 and of Clang 14 crash at random
# where addresses are randomised by 32 bits.
with_fixed_addresses() {
  if setarch -R true 2>/dev/null; then setarch -R "$@"; else "$@"; fi
}
