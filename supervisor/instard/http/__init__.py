"""The metrics endpoint, and the series that it reads from the store."""
