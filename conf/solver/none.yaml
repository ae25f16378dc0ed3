# The searches alone, with no ILP.
name: null
