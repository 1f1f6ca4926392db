"""The TOML config: its shape, how it is read, and what changed between two of them."""
