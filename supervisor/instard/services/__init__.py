"""Keeps the instances of services at their targets, and takes deploys to their verdicts."""
