"""Solutions: read without running them, built apart from running them, and bound in the process that runs them."""

from warpsmith.judge.solution.binding import Call, bind
from warpsmith.judge.solution.building import Built, build
from warpsmith.judge.solution.reading import read_solution, reference_solution, solution_from_source
from warpsmith.judge.solution.schema import Solution
from warpsmith.judge.solution.toolchain import BuildError, Runner, run_command

__all__ = [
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
