"""The inputs that a bundle is tried on, and their runs through each of its forms."""
