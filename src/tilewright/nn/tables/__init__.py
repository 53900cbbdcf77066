"""Embedding tables with sparse gradients: whole or sharded by rows, and their checkpoints."""
