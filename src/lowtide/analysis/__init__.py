"""Answers questions about a model: will it fit, where do time and memory go, and is the plan better than its peers."""
