"""Who starts next, where it runs, and why the others wait."""
