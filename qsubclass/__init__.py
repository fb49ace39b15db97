"""Quantized weights as a tensor subclass."""
