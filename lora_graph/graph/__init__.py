"""The program: tracing, custom ops and placements."""
