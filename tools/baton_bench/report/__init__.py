"""Results as one HTML file that needs nothing else."""

from baton_bench.report.page import render, render_greedy

__all__ = ["render", "render_greedy"]
