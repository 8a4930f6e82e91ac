"""What torch finds through entry points. It is imported with every torch, so it stands apart."""

import os


def register_backend() -> None:
    # Importing here, and not when torch loads the entry point, lets an error reach the user whole.
    from closeranks.torch._registry import register

    register()


def on_torch_import() -> None:
    if not (os.environ.get("CLOSERANKS_REPLACE_GLOO") or os.environ.get("CLOSERANKS_JOIN")):
        return
    from closeranks import _native

    if _native.join_requested():
        register_backend()  # torch would do so only after its rendezvous, which is too late.
    if _native.replace_gloo_requested():
        from closeranks.torch import replace_gloo

        replace_gloo()
