# Source this from the checkout's root. Where there is no GPU adapter, it provides Mesa's software Vulkan driver,
# so that the real shaders run. wgpu and slangpy both find the driver through the Vulkan loader.

has_gpu() {
    python -c "import sys
from tilewright.runtime.webgpu.adapters import adapters, describe
sys.exit(not any(describe(index).is_gpu for index in range(len(adapters()))))" 2>/dev/null
}

lavapipe="$PWD/.tools/lavapipe"
if ! has_gpu; then
    # The last file marks a whole install, so one that was cut short is made again.
    if [ ! -e "$lavapipe/complete" ]; then
        rm -rf "$lavapipe"
        python scripts/fetch_lavapipe.py "$lavapipe" || return
        touch "$lavapipe/complete"
    fi
    VK_DRIVER_FILES="$(echo "$lavapipe"/share/vulkan/icd.d/lvp_icd.*.json)"
    export VK_DRIVER_FILES LD_LIBRARY_PATH="$lavapipe/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
fi
