"""Faults of the network between the hosts of a Cluster."""

import contextlib

DROP, RESET, PROHIBIT = "drop", "reject with tcp reset", "reject with icmpx admin-prohibited"


def reset_connections(host, peers):
    """Aborts the connections of `host` to `peers`, at both ends."""
    host.run("ss -K -t " + " or ".join(f"dst {peer.ipv4} or dst [{peer.ipv6}]" for peer in peers))


@contextlib.contextmanager
def firewall(host, senders, verdict=DROP, *, only_dials=False):
    """Stops packets where they arrive, so that their sender sees no error but the verdict's."""
    match = "tcp flags & (syn | ack) == syn" if only_dials else "meta l4proto tcp"
    rules = f"""
        table inet faults {{
            chain input {{
                type filter hook input priority 0
                ip saddr {{ {", ".join(sender.ipv4 for sender in senders)} }} {match} {verdict}
                ip6 saddr {{ {", ".join(sender.ipv6 for sender in senders)} }} {match} {verdict}
            }}
        }}
    """
    host.run("nft -f -", rules)
    try:
        yield
    finally:
        host.run("nft delete table inet faults")


@contextlib.contextmanager
def unplugged(host, others):
    """Takes eth0 down. ARP would prolong that by up to a second, so it is told to retry sooner."""
    for each in (host, *others):
        each.ip("ntable change name arp_cache dev eth0 retrans 20")
    host.run("tee /proc/sys/net/ipv6/conf/eth0/keep_addr_on_down", stdin="1")
    host.ip("link set eth0 down")
    try:
        yield
    finally:
        host.ip("link set eth0 up")
