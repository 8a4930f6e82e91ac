"""Serves a mixture of experts that loses a rank in mid-request, and changes no token.

    closeranks run -n 4 --respawn examples/elastic_experts.py

Each expert is on two ranks, and each rank answers a prompt of its own three times: undisturbed,
while rank 0 kills itself, and after a replacement has taken experts from the survivors. The model
is a small Mixtral with seeded random weights, so its answers are token ids and not text.
"""

import argparse
import os
import signal
import sys
from collections.abc import Iterator

import torch
from transformers import DynamicCache, DynamicLayer, MixtralConfig, MixtralForCausalLM

import closeranks as cr
from closeranks.torch.moe import ExpertParallel

VOCABULARY = 512
EXPERTS = 8


def make_model() -> MixtralForCausalLM:
    torch.manual_seed(0)
    config = MixtralConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=EXPERTS,
        num_experts_per_tok=2,
        initializer_range=0.2,
    )
    return MixtralForCausalLM(config).eval()  # type: ignore[no-untyped-call, no-any-return]


def make_prompt(seed: int) -> list[int]:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(VOCABULARY, (4 + seed % 8,), generator=generator).tolist()


class Server:
    """A call fails for all survivors or for none, so they all take the same path through this."""

    def __init__(self, model: MixtralForCausalLM) -> None:
        self.model = model
        self.comm = cr.init(elastic=True)
        self.member = self.comm.members[self.comm.rank]
        self.newcomer = self.comm.epoch > 0
        nowhere: list[list[int]] | None = [[]] * EXPERTS if self.newcomer else None
        self.parallel = ExpertParallel(model, self.comm, replicas=2, placement=nowhere)
        self.taken: list[int] = []
        self._balanced_in = 0
        self._rebalance()

    @torch.no_grad()
    def generate(self, prompt: list[int], count: int) -> Iterator[int]:
        cache, fresh = DynamicCache(), prompt
        while count > 0:
            cached = cache.get_seq_length()
            try:
                logits = self.model(torch.tensor([fresh]), cache=cache).logits
            except cr.RankFailure:
                # The other replicas take over. The layers before the failure forget this step.
                self.comm = self.comm.shrink()
                for layer in cache.layers:
                    assert isinstance(layer, DynamicLayer)
                    layer.crop(cached - layer.get_seq_length())
                continue
            fresh, count = [int(logits[0, -1].argmax())], count - 1
            yield fresh[0]

    def admit(self, count: int = 0) -> None:
        """Between requests: lets newcomers in, at least `count`, and restores the replicas."""
        try:
            self.comm = self.comm.grow(count)
        except cr.RankFailure:
            self.comm = self.comm.shrink()
        self._rebalance()

    def _rebalance(self) -> None:
        while self._balanced_in != self.comm.epoch:
            try:
                self.taken = self.parallel.rebalance(self.comm)
                self._balanced_in = self.comm.epoch
            except cr.RankFailure:
                self.comm = self.comm.shrink()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tokens", type=int, default=12, help="in each answer (default: 12)")
    count = parser.parse_args().tokens
    if count < 1:
        parser.error("--tokens must be above 0")
    server = Server(make_model())

    def say(text: str) -> None:
        sys.stdout.write(f"member {server.member} {text}\n")
        sys.stdout.flush()

    def answer(occasion: str, doomed: bool = False) -> list[int]:
        tokens: list[int] = []
        for token in server.generate(make_prompt(server.member), count):
            tokens.append(token)
            if doomed and len(tokens) >= count // 2:
                os.kill(os.getpid(), signal.SIGKILL)
        say(f"{occasion}, on {server.comm.size} ranks: {tokens}")
        return tokens

    if server.newcomer:
        say(f"joined and took experts {server.taken}")
        answer("restored")
        return
    undisturbed = answer("undisturbed")
    disturbed = answer("through the kill", doomed=server.member == 0)
    server.admit(1)
    if not undisturbed == disturbed == answer("restored"):
        sys.exit("The answers differ")


if __name__ == "__main__":
    main()
