"""Copies of a bundle's graphs that show what its rounding hides. They are never kept."""
