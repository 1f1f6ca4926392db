"""Finding plugins, collecting what they offer, and running it."""
