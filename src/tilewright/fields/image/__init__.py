"""Fitting a field to a picture."""
