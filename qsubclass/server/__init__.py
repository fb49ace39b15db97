"""`qsubclass serve`: OpenAI's chat and completions API. It needs the `serve` extra."""
