"""What we ask of a transformers model: `info` in public, and `upstream` of its private parts."""
