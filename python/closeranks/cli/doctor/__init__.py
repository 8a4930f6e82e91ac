"""`closeranks doctor`: checks this host and its settings."""
