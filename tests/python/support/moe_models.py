"""Small seeded mixture-of-experts models of any family of transformers."""

import copy
import dataclasses
import importlib
import re
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close

from closeranks.torch.moe import ExpertParallel
from ranks import run_joined

VOCABULARY, EXPERTS = 96, 8

# The first pattern that matches a field of the family's config gives its value.
_SIZES = {
    r"(unpadded_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"ngram_vocab_size_base": 64,
    r"hidden_size": 64,
    r"\w*(intermediate|ffn_hidden|moe_hidden)_size|share_expert_dim|\w+_lora_rank": 24,
    r"hidden_size_per_layer_input|router_hidden_size|ple_embed_dim|hc_lowrank": 16,
    r"num_(hidden_)?layers": 4,
    r"\w*num_\w*heads|index_n_heads|n_groups?|num_expert_group|o_groups": 2,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": EXPERTS,
    r"num_experts_per_tok(en)?|moe_(top)?k|top_k_experts": 2,
    r"topk_group|first_k_dense_replace|n_shared_experts": 1,
    r"mamba_d_state|ssm_state_size|(mamba_)?chunk_size|block_size": 8,
    r"(pad|bos|eos)_token_id": 0,
}
_SPECIAL = {
    "deepseek_ocr2": {"mlp_layer_types": ["dense"] + ["sparse"] * 3},
    "dots3_note": {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2},
    "ernie4_5_vl_moe": {"moe_intermediate_size": [24, 16], "hidden_size": 256},
    "gemma4": {"enable_moe_block": True},
    "glm4v_moe": {"hidden_size": 256},
    "hunyuan_v1_moe": {"head_dim": 32},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "qwen4_exp": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "step3p7": {"sliding_window": 8},
    "zaya": {"num_experts_per_tok": 1},
}


def all_families():
    sources = sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    return [path.parent.name for path in sources if "@use_experts_impl" in path.read_text()]


def _text_model_of(family):
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    names = [name for name in module.__all__ if "PreTrained" not in name]
    for suffix in ("ForCausalLM", "TextModel", "Model"):
        for kind in (getattr(module, name) for name in names if name.endswith(suffix)):
            if not {"text_config", "vision_config"} & set(kind.config_class.sub_configs):
                return kind
    raise LookupError(f"{family} has no text model")


def make_model(family, **changes):
    """Its experts run the family's own code, and no two of its weights are equal."""
    kind = _text_model_of(family)
    sizes = {}
    for field in dataclasses.fields(kind.config_class):
        for pattern, size in _SIZES.items():
            if re.fullmatch(pattern, field.name):
                sizes.setdefault(field.name, size)
    config = kind.config_class(**sizes | _SPECIAL.get(family, {}) | changes)
    torch.manual_seed(0)
    model = kind._from_config(config, experts_implementation="eager").eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model


def text_of(rank, step=0):
    generator = torch.Generator().manual_seed(100 * step + rank)
    return torch.randint(1, VOCABULARY, (1, 5 + 2 * rank), generator=generator)


def output_of(model, rank, step=0):
    """The logits, or the last hidden state of a model without a head."""
    return model(input_ids=text_of(rank, step), use_cache=False)[0]


def loss_of(model, rank, step=0):
    output = output_of(model, rank, step)
    targets = text_of(rank, step + 1)[0] % output.size(-1)
    return torch.nn.functional.cross_entropy(output[0], targets)


def counterpart(tensors, name):
    """Of a tensor of an expert-parallel model, among those of the original."""
    if name in tensors:
        return tensors[name]
    stack, _, expert = name.rpartition(".")
    return None if tensors[stack] is None else tensors[stack][int(expert)]


def assert_same_weights(model, oracle, tolerance=0):
    found, whole = model.state_dict(), oracle.state_dict()
    assert_close(found, {name: counterpart(whole, name) for name in found}, atol=tolerance, rtol=0)


def gradients_of_one_process(oracle, ranks):
    for rank in range(ranks):
        loss_of(oracle, rank).backward()
    gradients = {name: parameter.grad for name, parameter in oracle.named_parameters()}
    oracle.zero_grad()
    return gradients


def assert_same_gradients(model, gradients):
    found = {name: parameter.grad for name, parameter in model.named_parameters()}
    expected = {name: counterpart(gradients, name) for name in found}
    assert_close(found, expected, atol=1e-4, rtol=1e-3)


def assert_same_output(model, oracle, rank):
    with torch.no_grad():
        assert_close(output_of(model, rank), output_of(oracle, rank), atol=1e-4, rtol=1e-4)


def check_family(family, folder):
    """Converts, differentiates, saves and loads on three ranks, each against one process."""
    oracle = make_model(family)
    gradients = gradients_of_one_process(oracle, 3)
    oracle.save_pretrained(folder / "stock")

    def body(comm):
        model = copy.deepcopy(oracle)
        parallel = ExpertParallel(model, comm, replicas=2)
        assert_same_output(model, oracle, comm.rank)
        loss_of(model, comm.rank).backward()
        parallel.sum_gradients(comm)
        assert_same_gradients(model, gradients)
        parallel.save_pretrained(folder / "ours", comm)

        loaded = ExpertParallel.from_pretrained(folder / "stock", comm)
        assert_same_weights(loaded.model, oracle)
        assert_same_output(loaded.model, oracle, comm.rank)
        loaded.save_pretrained(folder / "again", comm)

    run_joined(3, body)
    for name in ("ours", "again"):
        assert_same_weights(type(oracle).from_pretrained(folder / name), oracle)
        assert stored_shapes(folder / name) == stored_shapes(folder / "stock")


def stored_shapes(folder):
    files = folder.glob("*.safetensors")
    return {key: each.shape for path in files for key, each in load_file(path).items()}
