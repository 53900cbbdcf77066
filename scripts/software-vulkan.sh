# Source this from the checkout's root. Where there is no GPU adapter, it provides Mesa's software Vulkan driver,
# so that the real shaders run: conda-forge's build if a conda client is installed, or else Debian's older one.

has_adapter() {
    python -c "import sys, tilewright as tw
sys.exit(not any(d.backend == 'webgpu' and (d.is_gpu or '$1' == 'any') for d in tw.devices()))" 2>/dev/null
}

lavapipe="$PWD/.tools/lavapipe"
if ! has_adapter gpu; then
    conda_client="$(command -v micromamba || command -v mamba || command -v conda || true)"
    if [ ! -d "$lavapipe/share/vulkan" ] && [ -n "$conda_client" ]; then
        "$conda_client" create --yes --quiet --prefix "$lavapipe" --override-channels --channel conda-forge \
            mesa-lavapipe libvulkan-loader || rm -rf "$lavapipe"
    fi
    if [ -d "$lavapipe/share/vulkan" ]; then
        VK_DRIVER_FILES="$(echo "$lavapipe"/share/vulkan/icd.d/lvp_icd.*.json)"
        export VK_DRIVER_FILES LD_LIBRARY_PATH="$lavapipe/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
    elif ! has_adapter any; then
        as_root="$([ "$(id -u)" -eq 0 ] || echo sudo)"
        $as_root apt-get update --quiet
        $as_root apt-get install --yes --quiet mesa-vulkan-drivers libvulkan1
    fi
fi
