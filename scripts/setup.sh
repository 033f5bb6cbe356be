# Sourced by the other scripts, from the repository's root: installs what a build lacks and points
# cargo at a RocksDB that was compiled once. Left to itself, cargo compiles RocksDB's C++ (about
# 40 CPU minutes) again for every profile and every fresh checkout.

tools=${PHDFS_TOOLS_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/phdfs-tools}
rocksdb_version=11.8.1 # the one that the locked librocksdb-sys bundles
static_rocksdb=$tools/rocksdb-$rocksdb_version-static
mkdir -p "$tools"

# What the tests and benchmarks give to cargo. Any other choice would compile most crates again.
workspace=(--locked --workspace --features phdfs-python/extension)
export PYO3_NO_PYTHON=1

# Installs those of the named Debian packages that are missing.
need_packages() {
  local package missing=() as_root=()
  for package in "$@"; do
    dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  echo "Installing ${missing[*]}" >&2
  [ "$(id -u)" = 0 ] || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq >&2
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

# Runs tests, which mount, make network namespaces and switch users. An ordinary user does all that
# as the root of a user namespace, which owns the ids that /etc/subuid gives them.
with_root_rights() {
  if [ "$(id -u)" = 0 ]; then
    "$@"
    return
  fi
  need_packages uidmap
  local enter=(unshare --map-root-user --map-auto --mount)
  if ! "${enter[@]}" true || ! [ -w /dev/fuse ]; then
    echo "The tests need root, or else user namespaces, a line for $(id -un) in /etc/subuid and" \
      "/etc/subgid, and a writable /dev/fuse. See docs/reference/contributing.md." >&2
    return 1
  fi
  PATH=$PATH:/usr/sbin:/sbin "${enter[@]}" "$@"
}

# need_conda NAME SPEC...: installs conda-forge packages under $tools/NAME.
need_conda() {
  local prefix=$tools/$1
  shift
  [ ! -e "$prefix/.installed" ] || return 0
  if ! command -v micromamba >/dev/null; then
    echo "Install micromamba, and run this again: it needs $* from conda-forge." >&2
    return 1
  fi
  echo "Installing $* from conda-forge" >&2
  rm -rf "$prefix"
  micromamba create -y -q -p "$prefix" -c conda-forge "$@" >&2 && touch "$prefix/.installed"
}

# need_torch NAME PYTHON TORCH TORCHVISION [REQUIREMENTS]: makes an environment with those versions
# under $tools/NAME, and adds the requirements. Without micromamba, Python is the system's.
need_torch() {
  local env=$tools/$1 requirements=${5:-}
  if command -v micromamba >/dev/null; then
    need_conda "$1" "python=$2" "pytorch-cpu=$3" "torchvision=$4" pip
  elif [ ! -e "$env/.installed" ]; then
    need_packages python3-venv
    python3 -m venv "$env"
    "$env/bin/pip" install -q "torch==$3.*" "torchvision==$4.*"
    touch "$env/.installed"
  fi
  if [ -n "$requirements" ] && ! cmp -s "$requirements" "$env/${requirements//\//-}"; then
    "$env/bin/python" -m pip install -q -r "$requirements"
    cp "$requirements" "$env/${requirements//\//-}"
  fi
}

# need_python [REQUIREMENTS]: the same for the newest PyTorch, under $tools/python.
need_python() {
  need_torch python 3.12 2.13 0.28 "$@"
}

need_rocksdb() {
  if [ ! -e "$static_rocksdb/librocksdb.a" ] && command -v micromamba >/dev/null; then
    need_conda "rocksdb-$rocksdb_version" "rocksdb=$rocksdb_version"
    export ROCKSDB_LIB_DIR=$tools/rocksdb-$rocksdb_version/lib
  else
    need_static_rocksdb
  fi
}

need_static_rocksdb() {
  local built=$static_rocksdb
  if [ ! -e "$built/librocksdb.a" ]; then
    echo "Compiling RocksDB once into $built (about 40 CPU minutes; with micromamba, only a release needs it)" >&2
    unset ROCKSDB_LIB_DIR
    cargo build --locked --release -p librocksdb-sys --target-dir "$built/target"
    mv "$built"/target/release/build/librocksdb-sys-*/out/librocksdb.a "$built/"
    rm -rf "$built/target"
  fi
  export ROCKSDB_LIB_DIR=$built ROCKSDB_STATIC=1
}

if command -v dpkg-query >/dev/null; then
  need_packages g++ make libclang-dev
fi
[ -n "${ROCKSDB_LIB_DIR:-}" ] || need_rocksdb
