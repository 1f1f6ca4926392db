"""`instar top`, built on the protocol alone. All of this package is private."""
