"""Serves a pretrained mixture of experts that loses a rank in mid-answer, and changes no token.

    closeranks run -n 3 --respawn examples/elastic_experts.py

Each rank loads only its own experts of IBM's Granite (a download of 2.7 GB), and answers a question
of its own three times: undisturbed, while rank 0 kills itself, and after a replacement has taken
experts from the survivors. The survivors read the lost experts from the checkpoint, or with
`--replicas 2` use the other copies. The job needs 11 GB of memory, and 17 GB with two replicas.
"""

import argparse
import os
import signal
import sys
from collections.abc import Iterator

import torch
from transformers import AutoConfig, AutoTokenizer, DynamicCache, DynamicLayer

import closeranks as cr
from closeranks.torch.moe import ExpertParallel

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTIONS = [
    "Why is the sky blue?",
    "What does a compiler do?",
    "How do bees make honey?",
    "What is a prime number?",
]


class Server:
    """A call fails for all survivors or for none, so they all take the same path through this."""

    def __init__(self, comm: cr.Communicator, parallel: ExpertParallel) -> None:
        self.comm, self.parallel = comm, parallel
        self.member = comm.members[comm.rank]
        self.taken: list[int] = []
        self._balanced_in = 0
        self._rebalance()

    @torch.no_grad()
    def generate(self, prompt: list[int], count: int) -> Iterator[int]:
        cache, fresh = DynamicCache(), prompt
        while count > 0:
            cached = cache.get_seq_length()
            try:
                logits = self.parallel.model(torch.tensor([fresh]), cache=cache).logits
            except cr.RankFailure:
                self.comm = self.comm.shrink()
                if not all(self.parallel.placement):
                    self._rebalance()
                # The layers before the failure forget this step.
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


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=MODEL, help="a chat model's name or folder")
    parser.add_argument("--replicas", type=int, default=1, help="of each expert (default: 1)")
    parser.add_argument("--tokens", type=int, default=24, help="in each answer (default: 24)")
    parser.add_argument(
        "--dtype",
        default="float32",
        help="(default: float32; bfloat16 needs half the memory, but can round to another token)",
    )
    arguments = parser.parse_args()
    if arguments.tokens < 1:
        parser.error("--tokens must be above 0")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    name, count = arguments.model, arguments.tokens
    tokenizer = AutoTokenizer.from_pretrained(name)
    comm = cr.init(elastic=True)
    newcomer = comm.epoch > 0
    nowhere: list[list[int]] = [[]] * AutoConfig.from_pretrained(name).num_local_experts
    parallel = ExpertParallel.from_pretrained(
        name,
        comm,
        dtype=arguments.dtype,
        replicas=arguments.replicas,
        placement=nowhere if newcomer else None,
    )
    server = Server(comm, parallel)
    chat = [{"role": "user", "content": QUESTIONS[server.member % len(QUESTIONS)]}]
    question = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer.encode(str(question), add_special_tokens=False)

    def say(text: str) -> None:
        sys.stdout.write(f"member {server.member} {text}\n")
        sys.stdout.flush()

    def answer(occasion: str, doomed: bool = False) -> list[int]:
        tokens: list[int] = []
        for token in server.generate(prompt, count):
            tokens.append(token)
            if doomed and len(tokens) >= count // 2:
                os.kill(os.getpid(), signal.SIGKILL)
        say(f"{occasion}, on {server.comm.size} ranks: {tokenizer.decode(tokens)!r}")
        return tokens

    if newcomer:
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
