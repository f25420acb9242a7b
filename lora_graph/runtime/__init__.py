"""Open a bundle, run its ranks, generate and serve. Imports no torch."""
