"""Turns a step function into a graph, by running it once on tensors that hold no data."""
