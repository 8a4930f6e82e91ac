"""`closeranks bench`: times collectives."""
