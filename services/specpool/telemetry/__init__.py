"""Metrics, probes, traces and logs."""
