"""Recipes, their readers, and the one writer."""
