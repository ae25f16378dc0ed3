"""Quick plans: for a path or for sizes that are new, in a few compiled passes, with no spills and no search."""
