"""`closeranks bench`: times collectives on this host."""
