"""deep_ep_py under DeepEP's name."""

import importlib.util
import sys

from deep_ep_py.alias import find_other

# DeepEP may be later on the path than this folder: it was installed since, or a worker runs in another environment.
if (_other := find_other()) is not None and _other.loader is not None:
    sys.modules[__name__] = importlib.util.module_from_spec(_other)
    _other.loader.exec_module(sys.modules[__name__])
else:
    from deep_ep import utils  # noqa: F401
    from deep_ep_py import *  # noqa: F403
