"""Adapter files: PEFT and JSON."""
