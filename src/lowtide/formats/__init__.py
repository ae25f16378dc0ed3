"""Reads and writes graphs, profiles, plans and buffer tables. Nothing here imports torch."""
