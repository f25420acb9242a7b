"""The states that sequences carry from step to step."""
