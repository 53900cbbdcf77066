"""Finds a checkpoint, checks that it is a model that we can run, and uploads its weights."""
