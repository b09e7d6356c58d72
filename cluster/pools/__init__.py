"""A gateway's view of the replicas."""
