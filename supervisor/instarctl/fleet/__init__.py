"""`instar --nodelist`. ClusterShell is imported here alone."""
