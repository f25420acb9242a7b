"""Scheduling requests, running their steps and choosing their tokens."""
