"""Makes kernels faster unattended. A planner hands out problems, workers propose, and the judge alone scores."""
