"""The handoff from one generation to the next. docs/architecture.md has the diagram."""
