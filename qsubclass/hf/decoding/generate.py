from qsubclass.generation.generate import Generate  # noqa: F401
