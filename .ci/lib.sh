# Sourced by every step: installs tools on demand, and starts servers that end with the step.
# shellcheck shell=bash
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Several clones can share one folder of tools.
TOOLS=${MCP_SESSION_TOOLS:-$PWD/.tools}
TARGET=${CARGO_TARGET_DIR:-$PWD/target}
SCRATCH=$(mktemp -d)
RUNTIMES=${MCP_SESSION_RUNTIMES:-tokio smol std}

die() { echo "$*" >&2; exit 1; }
have() { command -v "$1" >/dev/null; }
digest() { cat "$@" | sha256sum | cut -c1-12; }

# The names of the crates that go to a registry.
published_crates() { grep -L '^publish = false' crates/*/Cargo.toml | cut -d/ -f2; }

# install_once DIR COMMAND...: runs COMMAND to fill DIR, unless it has already succeeded.
install_once() {
  local dir=$1; shift
  mkdir -p "$TOOLS"
  (
    flock 9
    [[ -e $dir/.installed ]] && exit
    echo "installing ${dir##*/}" >&2
    rm -rf "$dir"
    "$@" >&2
    touch "$dir/.installed"
  ) 9>"$dir.lock"
}

# use_conda NAME=VERSION...: puts these conda-forge packages first on PATH.
use_conda() {
  local dir=$TOOLS/${1/=/-}
  have micromamba || die "install $*, or micromamba to fetch it"
  install_once "$dir" micromamba create -qy -p "$dir" -c conda-forge "$@"
  PATH=$dir/bin:$PATH
}

# use_debian PROGRAM [PACKAGE...]: if the program is missing, installs the Debian packages, by default the one of its name.
use_debian() {
  PATH=$PATH:/usr/sbin
  have "$1" && return
  (($# == 1)) || shift
  ((EUID == 0)) || die "install $*"
  apt-get -qq update
  DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "$@" >/dev/null
}

# Node 22 or later, with the packages of interop/package.json and their programs on PATH.
use_node() {
  node -e 'process.exit(+(parseInt(process.versions.node) < 22))' 2>/dev/null || use_conda nodejs=22.22.3
  local dir
  dir=$TOOLS/npm-$(digest interop/package-lock.json)
  install_once "$dir" install_npm "$dir"
  ln -sfT "$dir/node_modules" interop/node_modules
  PATH=$dir/node_modules/.bin:$PATH
}

# node_test FILE: runs a file of node:test checks, so that a hang is a failure.
node_test() { timeout 300 node --no-warnings --test-reporter spec "$1"; }

# install_npm DIR [SOURCE]: installs the packages that SOURCE, by default interop, has locked.
install_npm() {
  mkdir "$1"
  cp "${2:-interop}"/package{,-lock}.json "$1"
  npm ci --prefix "$1" --ignore-scripts --loglevel error
}

# use_python NAME: sets PYTHON to an interpreter with the packages of interop/python/NAME.txt.
use_python() {
  local requirements=interop/python/$1.txt dir
  dir=$TOOLS/python-$1-$(digest "$requirements")
  install_once "$dir" install_python "$dir" "$requirements"
  PYTHON=$dir/bin/python
}

install_python() {
  python3 -m venv "$1"
  "$1/bin/pip" install -qr "$2"
}

# A compiler that has the wasm32 standard library.
use_wasm() {
  [[ -d $(rustc --print target-libdir --target wasm32-unknown-unknown) ]] && return
  use_conda rust=1.96.0 rust-std-wasm32-unknown-unknown=1.96.0
  # conda-forge's rustc looks for conda's own C compiler, which build scripts do not need.
  export CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=cc
}

# A compiler that can check for macOS and build for Windows. Its builds have a folder of their own.
use_cross_compiler() {
  use_debian x86_64-w64-mingw32-gcc gcc-mingw-w64-x86-64-win32
  use_conda rust-src=1.96.0 rust=1.96.0 rust-std-aarch64-apple-darwin=1.96.0
  # conda-forge's rustc looks for conda's own C compiler, which build scripts do not need.
  export CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=cc
  # Building a standard library needs this. Macros are rebuilt whenever it changes, so it is set for both targets.
  export RUSTC_BOOTSTRAP=1
  CROSS_TARGET=$TARGET/desktops
}

# cargo_for_windows SUBCOMMAND ARGUMENT...: needs use_cross_compiler. To run tests it needs use_wine too.
cargo_for_windows() {
  # conda-forge has no standard library for Windows, so cargo builds one.
  CARGO_PROFILE_DEV_DEBUG=false CARGO_TARGET_X86_64_PC_WINDOWS_GNU_RUNNER=wine \
    cargo "$1" --locked --quiet -Zbuild-std --target x86_64-pc-windows-gnu --target-dir "$CROSS_TARGET" "${@:2}"
}

# A new Windows under Wine, which ends with the step. It needs use_cross_compiler. WINEPATH is a folder on its PATH.
use_wine() {
  use_debian wine wine wine64
  export WINEPREFIX=$SCRATCH/wine WINEPATH=$SCRATCH/bin WINEDEBUG=-all WINEDLLOVERRIDES='mscoree,mshtml='
  mkdir "$WINEPATH"
  # Without this library a Rust program exits at once, silently and with status 0.
  x86_64-w64-mingw32-gcc -shared -o "$WINEPATH/bcryptprimitives.dll" .ci/bcryptprimitives.c -ladvapi32
  wineboot --init 2>"$SCRATCH/wineboot.log"
}

# cargo_workspace SUBCOMMAND ARGUMENT...: every step selects the same crates and features, so that they share one build.
cargo_workspace() { cargo "$1" --locked --quiet --workspace --all-features "${@:2}"; }

# The workspace's programs. With an example among them, they get the features that the tests have.
build_programs() { cargo_workspace build --bins --example mio; }

# build_peer MANIFEST ARGUMENT...: a program from outside the workspace, built beside ours to share dependencies.
build_peer() {
  CARGO_PROFILE_DEV_DEBUG=false cargo build --locked --quiet --target-dir "$TARGET" --manifest-path "$@"
}

# use_everything [release]: builds the demo programs, unless EVERYTHING_SERVER names another build to check.
use_everything() {
  [[ -v EVERYTHING_SERVER ]] && return
  if (($#)); then cargo build --locked --quiet -p everything --all-features --profile "$1"; else build_programs; fi
  EVERYTHING_SERVER=$TARGET/${1:-debug}/everything-server
}

# use_program: builds `mcp-session`, and sets MCP_SESSION to its path.
use_program() {
  build_programs
  export MCP_SESSION=$TARGET/debug/mcp-session
}

# make_certificate NAME [SUBJECT]: a self-signed one for SUBJECT, by default IP:127.0.0.1, as NAME.key and NAME.pem in SCRATCH.
make_certificate() {
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj "/CN=$1" \
    -addext "subjectAltName=${2:-IP:127.0.0.1}" -addext basicConstraints=critical,CA:FALSE \
    -keyout "$SCRATCH/$1.key" -out "$SCRATCH/$1.pem" 2>/dev/null
}

# start_server COMMAND...: runs a server whose first line of output is `listening on URL`,
# and sets MCP_URL and SERVER_PID.
start_server() {
  local out deadline=$((SECONDS + 120))
  out=$(mktemp "$SCRATCH/server.XXXX")
  "$@" >"$out" 2>"$out.log" &
  SERVER_PID=$!
  until read -r _ _ MCP_URL <"$out"; do
    kill -0 "$SERVER_PID" 2>/dev/null && ((SECONDS < deadline)) || die "did not start: $*"
    sleep 0.05
  done
  export MCP_URL SERVER_PID
}

# start_everything FLAG...: the demo server on a free port.
start_everything() { start_server "$EVERYTHING_SERVER" --listen 127.0.0.1:0 "$@"; }

# stop_server [PID]: stops that server, by default the last one started. It must still be running.
stop_server() {
  local pid=${1:-$SERVER_PID}
  kill "$pid" || die "the server ended before it was asked to"
  wait "$pid" || true
  if grep -s 'panicked at' "$SCRATCH"/*.log; then die "the server panicked"; fi
}

# on_each_runtime COMMAND...: runs COMMAND against a default demo server on each runtime.
on_each_runtime() {
  for RUNTIME in $RUNTIMES; do
    echo "--- $RUNTIME"
    start_everything --runtime "$RUNTIME"
    "$@"
    stop_server
  done
}

clean_up() {
  local status=$?
  jobs -pr | xargs -r kill 2>/dev/null || true
  if [[ -d $SCRATCH/wine ]]; then
    # This ends only the processes of the step's own prefix.
    WINEPREFIX=$SCRATCH/wine wineserver --kill || true
    WINEPREFIX=$SCRATCH/wine wineserver --wait
  fi
  ((status == 0)) || find "$SCRATCH" -name '*.log' -size +0 -exec tail -v -n 20 {} + >&2
  rm -rf "$SCRATCH"
}
trap clean_up EXIT
