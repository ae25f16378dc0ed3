"""From a graph to a plan that this machine can run: profile, solve, and keep both for the next process."""
