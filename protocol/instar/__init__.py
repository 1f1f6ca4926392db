"""What a client of instar needs.

Public: `instar.client` (blocking), `instar.aio` (trio and asyncio), `instar.messages`, `instar.errors`
and `instar.text`. Modules whose names start with an underscore are private. Nothing is imported here, so
that the command line starts quickly.
"""

__version__ = "0.1.0"
