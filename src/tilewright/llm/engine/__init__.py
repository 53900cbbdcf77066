"""The generation loops: prefill, decode, and the text of their output."""
