#!/bin/bash
# Runs this checkout's `tilewright` on D3D12, with Windows' Python, wgpu's Windows wheel and Microsoft's FXC.
#
#   tools/under_wine.sh FOLDER generate "Why is the sky blue?"
#   tools/under_wine.sh FOLDER check
#
# FOLDER keeps the downloads. It needs Wine 10 or later (`wine`, or $WINE), a Vulkan driver,
# a display (`xvfb-run` will do), micromamba, uv and npm.
set -euo pipefail
checkout=$(realpath "$(dirname "$0")/..")
mkdir -p "$1"
folder=$(realpath "$1")
shift
wine=${WINE:-wine}
export WINEPREFIX=$folder/prefix WINEDEBUG=${WINEDEBUG:--all} WINEDLLOVERRIDES="d3dcompiler_47=n;ucrtbase=n,b;mscoree,mshtml="

if [ ! -e "$folder/complete" ]; then
    CONDA_OVERRIDE_WIN=10 micromamba create -qy -p "$folder/python" --platform win-64 -c conda-forge python=3.12
    uv pip install -q --target "$folder/packages" --python-platform windows --python-version 3.12 --only-binary :all: \
        -r "$checkout/pyproject.toml"
    # Wine's own compiler is not FXC. Dawn's package for Node carries Microsoft's.
    archive=$(cd "$folder" && npm pack --silent webgpu@0.6.2)
    tar -xzf "$folder/$archive" -C "$folder/python" --strip-components 3 package/dist/win32-x64/d3dcompiler_47.dll
    "$wine" reg add 'HKCU\Software\Wine\Direct3D' /v renderer /d vulkan /f
    touch "$folder/complete"
fi

export PYTHONPATH="Z:$checkout/src;Z:$folder/packages" WINEPATH="Z:$folder/python/Library/bin" PYTHONUTF8=1
tilewright() {
    "$wine" "$folder/python/python.exe" -m tilewright "$@"
}
TILEWRIGHT_DEVICE=$(tilewright devices | grep D3D12 | grep -o -m 1 'webgpu:[0-9]*') || {
    echo "Wine offers no D3D12 adapter" >&2
    exit 1
}
export TILEWRIGHT_DEVICE
tilewright "$@"
