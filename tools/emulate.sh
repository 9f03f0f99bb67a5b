#!/usr/bin/env bash
# Runs the native kernels' tests under qemu-user, for processors that this machine is not:
#
#     tools/emulate.sh [neon] [neondot] [neonbf16] [avx2] [-- PYTEST ARGUMENTS]
#
# Each target is an emulated processor whose best instruction set is the one named, so detection
# is tested too. Emulation shows correctness, never speed. It needs Debian 12 on x86-64 with
# qemu-user, and in $PYTHON an environment that runs the tests. That qemu (7.2) gets NumPy's AVX2
# argsort wrong, so the kernels' generators do without it.
set -euo pipefail
cd "$(dirname "$0")/.."
PYTHON=${PYTHON:-python3}
ROOT=${ARM_ROOT:-$PWD/build/arm64}
source tools/debian.sh

targets=()
while [[ $# -gt 0 && $1 != -- ]]; do targets+=("$1") && shift; done
[[ $# -gt 0 ]] && shift
[[ ${#targets[@]} -gt 0 ]] || targets=(neon neondot neonbf16 avx2)
# Tests that fork or start a process are left out: qemu-user cannot follow them.
[[ $# -gt 0 ]] || set -- tests/compiler -k "not (forked or llvmlite)"

# Scalable vectors and signed pointers would only slow the emulation down.
declare -A arm_cpus=([neon]=cortex-a72 [neondot]=cortex-a76 [neonbf16]=max,sve=off,sme=off,pauth=off)

unpack_arm_python() {
    unpack_debian_packages "$ROOT" arm64 bookworm python3.11 libstdc++6
    "$PYTHON" -m pip install -q --target "$ROOT/site" --python-version 3.11 --only-binary :all: \
        --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
        numpy flatbuffers platformdirs blake3 pytest \
        "llvmlite==$("$PYTHON" -c 'import llvmlite; print(llvmlite.__version__)')"
    touch "$ROOT/ready"
}

for target in "${targets[@]}"; do
    case $target in
    neon | neondot | neonbf16)
        [[ -e $ROOT/ready ]] || unpack_arm_python
        python=(env "PYTHONPATH=$ROOT/site" "PYTHONHOME=$ROOT/usr"
            qemu-aarch64 -cpu "${arm_cpus[$target]}" -L "$ROOT" "$ROOT/usr/bin/python3.11")
        ;;
    avx2) python=(qemu-x86_64 -cpu Haswell-noTSX,check=off "$("$PYTHON" -c 'import sys; print(sys.executable)')") ;;
    *) echo "unknown target '$target': choose from neon, neondot, neonbf16, avx2" >&2 && exit 2 ;;
    esac
    echo "== $target"
    env -u OPENBLAS_CORETYPE -u PYTHONDONTWRITEBYTECODE OPENBLAS_NUM_THREADS=1 \
        PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 "QRT_EXPECTED_ISA=$target" \
        "${python[@]}" -m pytest -q -p no:cacheprovider "$@"
done
