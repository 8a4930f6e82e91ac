"""Asks the installed JAX what it makes of made-up hosts. It starts no backend.

The argument is a JSON list of [root, environment], and the answers are printed as JSON.
"""

import glob
import json
import os
import sys
import types
import warnings

sys.modules["libtpu"] = None  # so that an installed one cannot be imported
warnings.simplefilter("ignore")


def move_to(root, hardware):
    def under_root(function):
        return lambda path, *rest, **options: function(root + path, *rest, **options)

    paths = {name: under_root(getattr(os.path, name)) for name in ("exists", "getsize")}
    path = types.SimpleNamespace(join=os.path.join, dirname=os.path.dirname, **paths)
    hardware.os = types.SimpleNamespace(path=path, listdir=under_root(os.listdir))
    hardware.glob = types.SimpleNamespace(glob=under_root(glob.glob))
    hardware.open = under_root(open)


def main():
    from jax._src import cloud_tpu_init, config, hardware_utils, xla_bridge

    options = (config.jax_platforms, config.jax_pjrt_client_create_options)
    inherited = [config.jax_platforms.value, xla_bridge._options_from_jax_configs("tpu")]
    answers = []
    for root, environment in json.loads(sys.argv[1]):
        move_to(root, hardware_utils)
        os.environ.clear()
        os.environ.update(environment)
        for option in options:
            config.update(option.name, None)
        cloud_tpu_init.cloud_tpu_init()
        chips, generation = hardware_utils.num_available_tpu_chips_and_device_id()
        chosen = {option.name.upper(): option.value for option in options if option.value}
        answers.append(
            {
                "tpus": [chips, None if generation is None else generation.name],
                "nvidia": hardware_utils.has_visible_nvidia_gpu(),
                "amd": hardware_utils.num_available_amd_gpus(),
                "environment": {**os.environ, **chosen},
            }
        )
    assert not xla_bridge.backends_are_initialized()
    known = list(hardware_utils._TPU_PCI_DEVICE_IDS)
    print(json.dumps({"inherited": inherited, "ids": known, "answers": answers}))


main()
