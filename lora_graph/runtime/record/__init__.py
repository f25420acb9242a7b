"""The probes that an export stores, and their replay on a loaded bundle."""
