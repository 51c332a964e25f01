"""Benchmarks and probes: tasks, data, runs, grading and reports. Only the runner needs torch."""
