"""Prometheus metrics, kept as plain numbers so that they can cross a handoff."""
