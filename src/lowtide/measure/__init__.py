"""Measures what a graph's operators and transfers cost on this machine."""
