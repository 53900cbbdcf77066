"""KV caches, and the pool that keeps them from call to call."""
