"""The `torch.compile` backend, its passes, and the decompositions for export."""
