"""GPTQ on plain tensors: the statistics of a layer's inputs, the grid search and the solver."""

from qsubclass.gptq.hessian import Statistics
from qsubclass.gptq.solver import Solution, round_plainly, solve, solve_without_data

__all__ = ["Solution", "Statistics", "round_plainly", "solve", "solve_without_data"]
