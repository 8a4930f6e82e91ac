"""examples/elastic_fsdp.py, on a small Llama with GPT-2's tokenizer."""

import re
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

EXAMPLE = Path(__file__).parents[3] / "examples/elastic_fsdp.py"


@pytest.mark.timeout(400)
def test_it_trains_through_a_kill_as_one_process_would(launcher):
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    sizes |= {"vocab_size": len(tokenizer), "num_hidden_layers": 1, "initializer_range": 0.5}
    model = LlamaForCausalLM(LlamaConfig(tie_word_embeddings=True, **sizes))
    for each in (model, tokenizer):
        each.save_pretrained(launcher.directory / "model")
    (launcher.directory / "text").write_text(text := " ".join(map(str, range(2000))))

    flags = ["--model=model", "--text=text", "--steps=4", "--plot=losses.svg"]
    job = launcher.start([sys.executable, EXAMPLE, *flags])
    assert job.finish(360) == 0, job.output
    assert "undisturbed" in (launcher.directory / "losses.svg").read_text()
    steps = re.findall(r"loss ([\d.]+) on (\d) ranks", job.output)
    assert [int(size) for _, size in steps] == [3, 3, 3, 3, 3, 2, 3, 3]

    optimizer, expected = torch.optim.AdamW(model.parameters(), lr=1e-4), []
    for batch in torch.tensor(tokenizer.encode(text)[: 4 * 6 * 32]).view(4, 6, 32):
        (loss := model(batch, labels=batch).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert [float(loss) for loss, _ in steps] == pytest.approx(expected * 2, abs=1e-4)
