"""The GPUs of this node: finding them, and giving them to a run."""
