"""Which ranks share a host, and through which of them tokens cross between hosts.

Each rank has a *gateway* on every other host. Its tokens for that host land in the gateway's slot once, and the ranks
there read them from that slot. In a high-throughput combine the gateway sums those ranks' rows and returns one.
"""

from typing import NamedTuple


class Topology(NamedTuple):
    """As one rank sees it. Each list has an entry for every rank, except `neighbours`."""

    via: list[int]  # who takes this rank's tokens for that rank: its gateway there, or that rank itself
    holder: list[int]  # in whose slot on this host that rank's tokens land
    is_gathered: list[bool]  # whether rows for that rank are summed on this host first
    neighbours: list[int]  # the ranks on this host, this one too
    has_gateways: bool  # the same on every rank, as is the next
    largest_host: int

    @staticmethod
    def of(rank: int, host_of: list[int], can_shrink: bool) -> "Topology":
        """A lost gateway would take healthy ranks' tokens with it, so with `can_shrink` there are none."""
        ranks = range(len(host_of))
        members: dict[int, list[int]] = {}
        for each in ranks:
            members.setdefault(host_of[each], []).append(each)
        neighbours = members[host_of[rank]]
        has_gateways = 1 < len(members) < len(host_of) and not can_shrink

        def gateway(source: int, there: int) -> int:
            """The ranks of other hosts take turns, so on equal hosts a rank's gateways have its local rank."""
            if not has_gateways or host_of[source] == host_of[there]:
                return there
            host = members[host_of[there]]
            return host[(source - sum(member < source for member in host)) % len(host)]

        return Topology(
            via=[gateway(rank, peer) for peer in ranks],
            holder=[gateway(peer, rank) for peer in ranks],
            is_gathered=[has_gateways and len(neighbours) > 1 and host_of[peer] != host_of[rank] for peer in ranks],
            neighbours=neighbours,
            has_gateways=has_gateways,
            largest_host=max(map(len, members.values())),
        )
