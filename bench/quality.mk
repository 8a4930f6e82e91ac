#   make bench-perplexity  GPT-2's perplexity under each wire format (BENCH_ARGS=--help)
#   make bench-loss        loss curves of DDP and FSDP2 under each recipe (BENCH_ARGS=--help)

# Any other text will do: make bench-loss TEXT=book.txt
TEXT ?= build/text/devil.txt

.PHONY: bench-perplexity bench-loss

# Over TCP each rank counts as a host, so values are rounded as often as in a cluster.
bench-perplexity bench-loss: bench-%: $(NEWEST)/.closeranks $(TEXT)
	CLOSERANKS_TRANSPORT=tcp PYTHONPATH=examples \
		$(NEWEST)/bin/closeranks run -n 2 bench/wire_$*.py $(TEXT) $(BENCH_ARGS)

# Unpacked and not installed, because the package would bring a server with it.
build/text/devil.txt:
	@echo "==> Downloading with apt: Ambrose Bierce's Devil's Dictionary, public domain (180 kB)"
	@rm -rf $(@D) && mkdir -p $(@D)
	cd $(@D) && { apt-get download dict-devil || { apt-get update -q && apt-get download dict-devil; }; }
	dpkg-deb --extract $(@D)/dict-devil_*.deb $(@D)/package
	zcat < $(@D)/package/usr/share/dictd/devil.dict.dz | sed '1,/PREFACE/d' > $@
