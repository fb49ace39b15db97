"""One file a method, on plain tensors. `base` says what a method is."""
