"""Runs a plan in place of the step that it was made from."""
