"""The pipeline, lowering, the bundle and refit."""
