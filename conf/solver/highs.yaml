name: highs
