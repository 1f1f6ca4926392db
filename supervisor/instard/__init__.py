"""The `instard` command. Only `instard.plugin` is public; every other module is private."""
