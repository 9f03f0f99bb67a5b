#!/usr/bin/env bash
# Runs Python as other platforms have it, from the root of the checkout:
#
#     tools/platforms.sh [windows] [windows-numpy1] [i386] [armv7] [-- PYTHON ARGUMENTS]
#
#     windows          64-bit Windows under wine, with NumPy 2 and the JIT
#     windows-numpy1   the same with NumPy 1.26, whose default integer has 32 bits there
#     i386             32-bit x86 Linux, with Debian 13's NumPy 2 and no llvmlite
#     armv7            32-bit Arm Linux under qemu-user, with the same; $QEMU_CPU names the processor
#
# Without arguments it runs the tests on the first three. For recorded cases, end it with
# `-- -m tools.recorded FOLDER`. It needs Debian 12 on x86-64, and for Windows also Debian's wine
# and wine64, micromamba and uv. Each platform is set up once, under build/platforms.
set -euo pipefail
cd "$(dirname "$0")/.."
ROOT=${PLATFORMS_ROOT:-$PWD/build/platforms}
source tools/debian.sh

platforms=()
while [[ $# -gt 0 && $1 != -- ]]; do platforms+=("$1") && shift; done
[[ $# -gt 0 ]] && shift
[[ ${#platforms[@]} -gt 0 ]] || platforms=(windows windows-numpy1 i386)
[[ $# -gt 0 ]] || set -- -m pytest -q -p no:cacheprovider

# Runs a command unless it has already filled the folder.
once() {
    local folder=$1 && shift
    [[ -e $folder/ready ]] && return
    mkdir -p "$ROOT"
    "$@"
    touch "$folder/ready"
}

# conda-forge's Python, and wheels of qrt's dependencies, whose markers uv judges as Windows would.
install_windows_python() {
    local root=$1 numpy=$2
    micromamba create -q -y -p "$root" -c conda-forge --platform win-64 python=3.11
    uv pip install -q --target "$root/Lib/site-packages" --python-platform x86_64-pc-windows-msvc \
        --python-version 3.11 --only-binary :all: -r pyproject.toml pytest "$numpy"
}

on_windows() {
    local root=$ROOT/$1 numpy=$2 && shift 2
    once "$root" install_windows_python "$root" "$numpy"
    # Wine's own C runtime lacks functions that NumPy calls. Python there needs pipes for its
    # standard streams, and refuses files.
    : | WINEPREFIX=$ROOT/wine WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n,b;mscoree=;mshtml=" \
        WINEPATH="Z:$root/Library/bin" PYTHONPATH="Z:$PWD" QRT_CACHE_DIR="Z:$root/cache" \
        wine "$root/python.exe" "$@" 2>&1 | cat
}

# install_debian_python FOLDER ARCHITECTURE LIBRARIES LOADER BLAS [EMULATOR]
# The wrapper stands for the interpreter, also where a test starts `sys.executable`.
install_debian_python() {
    local root=$1 libraries=$1/usr/lib/$3
    unpack_debian_packages "$root" "$2" trixie "$5" \
        python3-{numpy,flatbuffers,platformdirs,pil,soundfile,rich,yaml,pytest}
    cat >"$root/usr/bin/python" <<WRAPPER
#!/bin/sh
exec ${6:-} "$libraries/$4" --argv0 "$root/usr/bin/python" \\
    --library-path "$libraries:$libraries/openblas-serial:$libraries/blas:$libraries/lapack" \\
    "$root/usr/bin/python3" "\$@"
WRAPPER
    chmod +x "$root/usr/bin/python"
}

on_i386() {
    local root=$ROOT/i386
    once "$root" install_debian_python "$root" i386 i386-linux-gnu ld-linux.so.2 libblas3
    PYTHONPATH=$PWD "$root/usr/bin/python" "$@"
}

# By default it is a Cortex-A8, which has nothing beyond what the target asks for.
on_armv7() {
    local root=$ROOT/armv7
    once "$root" install_debian_python "$root" armhf arm-linux-gnueabihf ld-linux-armhf.so.3 \
        libopenblas0-serial qemu-arm
    QEMU_CPU=${QEMU_CPU:-cortex-a8} PYTHONPATH=$PWD "$root/usr/bin/python" "$@"
}

unset OPENBLAS_CORETYPE PYTHONDONTWRITEBYTECODE
export OPENBLAS_NUM_THREADS=1
for platform in "${platforms[@]}"; do
    echo "== $platform"
    case $platform in
    windows) on_windows "$platform" 'numpy>=2' "$@" ;;
    windows-numpy1) on_windows "$platform" 'numpy<2' "$@" ;;
    i386) on_i386 "$@" ;;
    armv7) on_armv7 "$@" ;;
    *) echo "unknown platform '$platform': choose from windows, windows-numpy1, i386, armv7" >&2 && exit 2 ;;
    esac
done
