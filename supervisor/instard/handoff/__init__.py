"""The handoff from one generation to the next. docs/design/architecture.md has the diagram."""
