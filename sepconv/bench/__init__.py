"""The benchmark: workloads, timing, stored results and the report."""
