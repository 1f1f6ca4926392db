"""What acts on processes: the typed client of the keeper, the cgroup of a run, and every launch."""
