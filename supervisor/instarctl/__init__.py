"""The `instar` command. Its modules are private. It imports little, and late, because it starts often."""
