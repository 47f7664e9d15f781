"""Workloads, the benchmark driver, and the baselines that pooling is compared with."""
