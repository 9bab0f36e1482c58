"""The part of `Buffer` that goes on without lost ranks."""

from deep_ep_py.endpoint import Endpoint


class Masking(Endpoint):
    pass
