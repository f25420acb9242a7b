"""Which pieces of a tensor stay whole, and which rank gets each."""
