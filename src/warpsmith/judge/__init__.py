"""The judge checks a kernel's outputs, times it, and compares the time with the hardware's limit.

    with Judge("cuda") as judge:
        for verdict in judge.judge(load_problem("problems/softmax"), read_solution("softmax.cu")):
            print(verdict.status, verdict.reason or verdict.performance.speedup)

docs/reference/judge.md says what is and is not defended.
"""

from warpsmith.judge.isolation import Limits
from warpsmith.judge.problem import load_problem
from warpsmith.judge.profile import Profile
from warpsmith.judge.ratio import Finding, Ratio
from warpsmith.judge.session import Judge
from warpsmith.judge.solution import read_solution
from warpsmith.judge.verdict import Status, Verdict, overall

__all__ = [
    "Finding",
    "Judge",
    "Limits",
    "Profile",
    "Ratio",
    "Status",
    "Verdict",
    "load_problem",
    "overall",
    "read_solution",
]
