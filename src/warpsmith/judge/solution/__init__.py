"""Reading, building and loading solutions. Only the last step, `bind`, runs a solution's code."""

from warpsmith.judge.solution.binding import Bound, Call, bind
from warpsmith.judge.solution.building import Built, build
from warpsmith.judge.solution.reading import read_solution, reference_solution, solution_from_source
from warpsmith.judge.solution.schema import Solution
from warpsmith.judge.solution.toolchain import BuildError, Runner, run_command

__all__ = [
    "Bound",
    "BuildError",
    "Built",
    "Call",
    "Runner",
    "Solution",
    "bind",
    "build",
    "read_solution",
    "reference_solution",
    "run_command",
    "solution_from_source",
]
