"""Fitting a signed-distance field to a triangle mesh. A triangle array has shape (count, 3 corners, 3 axes)."""

SUFFIXES = (".obj", ".ply", ".stl", ".glb", ".off")
