"""The eager reference, the probes and the verdict."""
