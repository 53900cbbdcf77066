"""What layers keep from token to token: their state specs, and the paged KV cache with its prefix cache."""
