"""Whole jobs, from a folder to a folder. The command line only parses and prints."""
