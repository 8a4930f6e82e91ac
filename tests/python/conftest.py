import os

import pytest

# Ranks are forked from the test process, which therefore must not start OpenMP's threads.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"

pytest.register_assert_rewrite("cases", "layouts", "oracle")
