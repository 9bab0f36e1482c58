"""The tuning object of high-throughput calls."""

from dataclasses import dataclass

from deep_ep_py import layout
from deep_ep_py.exchange.checks import check_int

MAX_SMS = 1 << 16


@dataclass
class Config:
    """`num_sms` caps the SMs of a call, and `num_max_nvl_chunked_recv_tokens` sets the size hint.

    The other fields tune DeepEP's hardware, and have no effect.
    """

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def __post_init__(self) -> None:
        check_int("num_sms", self.num_sms, 1, MAX_SMS)
        check_int("num_max_nvl_chunked_recv_tokens", self.num_max_nvl_chunked_recv_tokens, 1, layout.MAX_ROWS)

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """Bytes for `num_nvl_bytes`. Any number of tokens fits, in rounds."""
        return layout.high_throughput_bytes(
            check_int("hidden_bytes", hidden_bytes, 1, 8 * layout.MAX_HIDDEN),
            check_int("num_ranks", num_ranks, 1, layout.MAX_RANKS),
            self.num_max_nvl_chunked_recv_tokens,
        )

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """0, as one region serves the peers on this host and on others."""
        return 0
