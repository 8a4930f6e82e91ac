"""`closeranks run`: starts the ranks of a job, supervises them and ends them."""
