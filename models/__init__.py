"""The built-in model, and opening a transformers model or a live module."""
