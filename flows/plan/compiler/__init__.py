"""The compiler turns settings into a graph of stages, a placement and a verified schedule."""
