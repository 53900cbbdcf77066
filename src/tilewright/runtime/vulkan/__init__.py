"""The Vulkan back end: Slang shaders with cooperative matrices, through slangpy."""
