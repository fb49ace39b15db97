"""Exported programs, for other runtimes."""
