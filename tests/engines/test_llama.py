"""The plugin in llama.cpp's real servers, against the text that one process gives."""

import contextlib
import functools
import os
import signal
import time

import pytest

from clusters import new_cluster
from engine_process import EngineProcess
from llama_servers import BUILD, PLUGIN, Servers

pytestmark = pytest.mark.timeout(600)

# Quantised weights round their inputs too, so the order of a sum could change a token.
MODEL = BUILD.parent / "SmolLM2-360M-Instruct-f32.gguf"
PROMPT = "Alan Turing theorized that computers would one day become"
TOKENS = 24


def client(host, *flags, tokens=TOKENS):
    greedy = ("--temp", 0, "--ignore-eos", "-n", tokens, "-no-cnv", "-p", PROMPT)
    options = ("-m", MODEL, "-c", 2048, "-fa", "on", "-fit", "off", "-lv", 0, "--offline")
    words = (BUILD / "bin/llama-completion", *greedy, *options, *flags)
    # To print a backtrace, ggml would run gdb for a second before it aborts.
    return EngineProcess(host, *words, variables={"GGML_NO_BACKTRACE": "1"})


def generate(host, *flags):
    with client(host, *flags) as running:
        assert running.process.wait() == 0, running.output
        return running.output[running.output.index(PROMPT) :].strip()


@functools.cache
def text_of_one_process():
    with new_cluster(1) as cluster:
        text = generate(cluster.hosts[0])
    assert len(text.split()) > len(PROMPT.split()) + TOKENS // 2, text
    return text


@contextlib.contextmanager
def servers_on(letters, **variables):
    """A letter for each server names its host. The client runs on the first."""
    with new_cluster(len(set(letters))) as cluster:
        hosts = [cluster.hosts[ord(letter) - ord("a")] for letter in letters]
        with Servers(hosts, PLUGIN | {"CLOSERANKS_LOG": "debug"} | variables) as servers:
            yield hosts[0], servers


def sums(servers):
    return servers.processes[0].output.count("all_reduce")


@pytest.mark.parametrize("letters", ["aa", "aaa", "ab", "aba"])
def test_servers_give_one_processs_text(letters):
    with servers_on(letters) as (host, servers):
        assert generate(host, *servers.client_flags) == text_of_one_process()
        assert sums(servers) >= 2 * 32 * TOKENS  # Two in each of the model's layers.


def test_sums_take_the_network_on_which_the_servers_met():
    with new_cluster(2) as cluster:
        for number, host in enumerate(cluster.hosts, 1):
            host.ipv4 = f"10.88.0.{number}"
            cluster.plug(host, "fast0", "fast", f"{host.ipv4}/24")
        first = cluster.hosts[0]
        with (
            Servers(cluster.hosts, PLUGIN | {"CLOSERANKS_LOG": "debug"}) as servers,
            client(first, *servers.client_flags, tokens=2000) as running,
        ):
            running.wait_for(lambda: sums(servers) > 100)
            for host in cluster.hosts:
                sockets = host.run("ss -tanH state listening state established").splitlines()
                assert {line.split()[3].rpartition(":")[0] for line in sockets} == {host.ipv4}


def test_sums_travel_in_8_bits_on_request():
    with servers_on("ab", GGML_CLOSERANKS_WIRE="int8") as (host, servers):
        words = generate(host, *servers.client_flags).split()
        assert "compressed_all_reduce" in servers.processes[0].output
        common = len(PROMPT.split()) + 2
        assert words[:common] == text_of_one_process().split()[:common]


@pytest.mark.parametrize(
    ("letters", "number"),
    [("aaa", signal.SIGKILL), ("abc", signal.SIGKILL), ("aaa", signal.SIGSTOP)],
)
def test_the_other_servers_name_a_lost_one_and_take_a_new_client(letters, number):
    with servers_on(letters, CLOSERANKS_HEARTBEAT="3") as (host, servers):
        first, lost, last = servers.processes
        with client(host, *servers.client_flags, tokens=2000) as running:
            running.wait_for(lambda: sums(servers) > 500)
            closed = [each.output.count("Client connection closed") for each in (first, last)]
            os.kill(lost.process.pid, number)
            signalled = time.monotonic()
            for server, before in zip((first, last), closed, strict=True):
                server.wait_for(
                    lambda s=server, n=before: s.output.count("Client connection closed") > n, 60
                )
                blame = [
                    line for line in server.output.splitlines() if line.startswith("closeranks: ")
                ]
                assert len(blame) == 1 and "rank 1 " in blame[0], blame
            print(f"named and dropped the client after {time.monotonic() - signalled:.2f} s")
            assert running.process.wait(60) != 0
            print(f"the client ended after {time.monotonic() - signalled:.2f} s")
        flag, endpoints, *others = servers.client_flags
        survivors = ",".join(endpoints.split(",")[::2])
        assert generate(host, flag, survivors, *others) == text_of_one_process()
