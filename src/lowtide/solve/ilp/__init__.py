"""The Pyomo models, and the one place that runs them. Pyomo is imported only when a model is solved."""
