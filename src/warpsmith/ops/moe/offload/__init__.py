"""Experts that may lie in host memory: where each is, and the launches and copies that move them."""
