"""For models that outgrow memory or one machine: streaming, resuming, and several ranks."""
