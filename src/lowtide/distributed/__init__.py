"""What DistributedDataParallel does, as operators of a plan, and how ranks agree on that plan."""
