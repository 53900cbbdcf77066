"""What WebGPU and Vulkan share: arrays, their memory, the queue of launches, and shader templates."""
