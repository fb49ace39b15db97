"""Runs a model's own forward on calibration data, and stops it at each weight."""
