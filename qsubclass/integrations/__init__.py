"""Bridges to other libraries. `hooks` lists every patch, and `callers` every look at the stack."""
