"""Graphs, costs, plans, the scorer and the checker. Nothing here imports torch."""
