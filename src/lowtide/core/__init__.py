"""Graphs, costs, plans, their files and the checker. Nothing here imports torch."""
