"""Builds a model and its step from a config. `spec` imports no torch."""
