#!/bin/sh
# Hold the built-in cases to the release's digests on an emulated Arm processor: tests/arm.sh PYTHON [QUANTIZATION...]
# It needs Debian 12 with qemu-user, and downloads about 300 MB into build/arm.
set -eu
python=$1; shift
root=$PWD/build/arm
if [ ! -e "$root/ready" ]; then
    mkdir -p "$root/apt/lists/partial" "$root/apt/archives/partial" "$root/packages/latentserve"
    : > "$root/apt/status"
    apt="apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::State=$root/apt
        -o Dir::State::status=$root/apt/status -o Dir::Cache=$root/apt -o Debug::NoLocking=1"
    $apt update
    $apt install --download-only --no-install-recommends -y python3.11 libstdc++6 libgomp1
    for package in "$root"/apt/archives/*.deb; do dpkg-deb -x "$package" "$root"; done
    # This torch's wheel for Arm brings no CUDA. It goes in by itself, as pip would choose its needs for this machine.
    pip="$python -m pip install -q --target $root/packages --python-version 3.11 --only-binary :all: --no-compile
        $(printf -- '--platform manylinux_2_%s_aarch64 ' 17 27 28 31) --platform manylinux2014_aarch64"
    $pip --no-deps torch==2.9.1
    $pip --constraint constraints.txt numba safetensors tokenizers huggingface_hub llguidance jinja2 sympy psutil rich regex pillow
    for package in kernels model service; do ln -sfn "$PWD/$package" "$root/packages/latentserve/$package"; done
    touch "$root/ready"
fi
export PYTHONPATH="$root/packages" PYTHONHOME="$root/usr" LATENTSERVE_CACHE_DIR="$root/cache"
export NUMBA_CPU_NAME=neoverse-n1 NUMBA_CPU_FEATURES=+neon,+dotprod,+fp-armv8
exec qemu-aarch64 -cpu neoverse-n1 -L "$root" "$root/usr/bin/python3.11" -m tests.digests "$@"
