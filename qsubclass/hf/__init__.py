"""The names under which parts of a model were pickled."""
