# Source this from the checkout's root. Where there is no GPU adapter, it provides Mesa's software Vulkan driver,
# so that the real shaders run: conda-forge's build if a conda client is installed, or else Debian's older one.
# wgpu and slangpy both find the driver through the Vulkan loader.

has_adapter() {
    python -c "import sys
from tilewright.runtime.webgpu.adapters import adapters, describe
sys.exit(not any(describe(index).is_gpu or '$1' == 'any' for index in range(len(adapters()))))" 2>/dev/null
}

lavapipe="$PWD/.tools/lavapipe"
if ! has_adapter gpu; then
    scripts/fetch-lavapipe
    if [ -d "$lavapipe/share/vulkan" ]; then
        VK_DRIVER_FILES="$(echo "$lavapipe"/share/vulkan/icd.d/lvp_icd.*.json)"
        export VK_DRIVER_FILES LD_LIBRARY_PATH="$lavapipe/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
    else
        echo "Using the system's Vulkan driver. The Vulkan tests fail on Debian 12's: install micromamba." >&2
        if ! has_adapter any; then
            as_root="$([ "$(id -u)" -eq 0 ] || echo sudo)"
            $as_root apt-get update --quiet
            $as_root apt-get install --yes --quiet mesa-vulkan-drivers libvulkan1
        fi
    fi
fi
