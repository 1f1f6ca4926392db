"""All that more than one test file needs. The guest imports this package too, and has no hypothesis."""
