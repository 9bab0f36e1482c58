"""The part of `Buffer` that leads to the KV exchange."""

from deep_ep_py.endpoint import Endpoint


class KVAccess(Endpoint):
    pass
