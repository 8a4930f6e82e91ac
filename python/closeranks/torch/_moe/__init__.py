"""What closeranks.torch.moe exports. Only `loading` and `saving` import transformers."""
