.PHONY: test-slurm

# Needs root. The nodes are network namespaces, and the host's own Slurm is not involved.
test-slurm: $(NEWEST)/.closeranks
	@scripts/require iproute2 munge slurmctld slurmd slurm-client
	PATH="$(CURDIR)/$(NEWEST)/bin:$$PATH" CI=1 pytest tests/slurm $(PYTEST_ARGS)
