"""Safetensors that were quantised before they were published: fp8, FP4, GPTQ, AWQ and compressed-tensors."""
