"""Installs conda-forge's build of Mesa's software Vulkan driver, and the Vulkan loader, in the given folder."""

import asyncio
import os
import sys
from pathlib import Path

import rattler


async def fetch(prefix: Path) -> None:
    specs = ["mesa-lavapipe 26.*", "libvulkan-loader"]
    packages = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(packages, prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(fetch(Path(sys.argv[1]).absolute()))
    # rattler's threads outlive the install, and can crash an interpreter that is shutting down.
    os._exit(0)
