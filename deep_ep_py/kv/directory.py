"""The jobs that this rank is connected to: how they come, and how they go."""

import collections
import functools
import hmac
import json
import time
from typing import Any

import torch.distributed as dist

from deep_ep_py import extras
from deep_ep_py.errors import ExchangeError, ExchangeTimeoutError, MismatchError, RankLostError
from deep_ep_py.kv.address import Address
from deep_ep_py.kv.messages import Ending
from deep_ep_py.kv.peers import Home, Peer
from deep_ep_py.kv.plan import partners
from deep_ep_py.kv.progress import Progress
from deep_ep_py.kv.regions import CacheLayout, difference
from deep_ep_py.links.channel import Channel, Post
from deep_ep_py.links.gloo_channel import GlooPost
from deep_ep_py.links.nixl_channel import NixlPost
from deep_ep_py.links.socket_channel import SocketPost

_REMEMBERED = 1024
_MALFORMED = (ValueError, TypeError, KeyError, AttributeError, RecursionError)


class Directory:
    """A caller says hello with its layout, and is answered with the other's. After that the two are equals."""

    job = secret = ""

    def __init__(self, home: Home, memory: dict[str, Any], progress: Progress, timeout_secs: float) -> None:
        self._home, self._memory, self._progress, self._timeout_secs = home, memory, progress, timeout_secs
        self.sockets = SocketPost()
        self.posts: dict[str, Post] = {"socket": self.sockets}
        self.peers: dict[Channel, Peer] = {}
        self.partners: dict[str, list[Peer]] = {}
        """By job, for those with all the ranks connected that this one deals with."""
        self.departed: collections.OrderedDict[str, None] = collections.OrderedDict()
        self._answers: dict[Channel, Peer | Exception | None] = {}  # for the calls that this rank is making

    def open_nixl(self) -> None:
        if "nixl" not in self.posts:
            post = NixlPost(self._home.kernels.device, self._timeout_secs)
            with self._progress.lock:
                self._progress.check_open()
                self.posts = {"nixl": post} | self.posts
                self._progress.wake_by(0.0)

    def open_gloo(self, group: dist.ProcessGroup) -> None:
        post = GlooPost(group, self._timeout_secs, self._progress.wake)
        with self._progress.lock:
            self.posts = {"torch": post} | self.posts

    def connect(self, address: Address, link: str, timeout_secs: float) -> None:
        """Unlike the rest, it takes the lock itself."""
        deadline, home = time.monotonic() + timeout_secs, self._home.layout
        for rank in partners(home.rank, home.num_ranks, len(address.contacts)):
            with self._progress.lock:
                self._progress.check_open()
                if any((peer.job, peer.layout.rank) == (address.job, rank) for peer in self.peers.values()):
                    continue
            name = f"rank {rank} of job {address.job}"
            channel = self._dial(address.contacts[rank], link, name, timeout_secs, address.secret)
            try:
                self._progress.wait(functools.partial(self._is_answered, channel), deadline - time.monotonic())
            finally:
                with self._progress.lock:
                    answer = self._answers.pop(channel)
                    if answer is None and not self._progress.is_closing:
                        channel.close()
            self._progress.check_open()
            if answer is None:
                raise ExchangeTimeoutError(f"connect: {name} did not answer in {timeout_secs} s.", rank)
            if isinstance(answer, Exception):
                raise type(answer)(f"connect: {name} {answer}")

    def on_greeting(self, channel: Channel, message: bytes) -> None:
        """The first message on a channel, which is a hello or the answer to one."""
        if not channel.is_open:  # it was dropped for an earlier message of the same turn
            return
        is_answer = channel in self._answers
        outcome: Peer | Exception
        try:
            fields = json.loads(message)
            if is_answer and "refused" in fields:
                raise ExchangeError(f"refused: {str(fields['refused'])[:300]}")
            if not is_answer and not hmac.compare_digest(str(fields["secret"]).encode(), self.secret.encode()):
                raise ExchangeError("the address is not this job's.")
            layout = CacheLayout.from_json(fields["layout"])
            if not is_answer:
                channel.send(self._greeting())
            if found := difference(self._home.layout, layout):
                raise MismatchError(f"has another kind of cache: {found}")
            if layout.rank not in partners(self._home.layout.rank, self._home.layout.num_ranks, layout.num_ranks):
                raise MismatchError("has no heads in common with this rank.")
            outcome = self._add(Peer(self._home, channel, str(fields["job"])[:32], layout, dict(fields["memory"])))
        except (ExchangeError, *_MALFORMED) as error:
            outcome = error if isinstance(error, ExchangeError) else ExchangeError(f"sent a bad greeting: {error}")
            if not is_answer and not isinstance(error, MismatchError):
                channel.send(json.dumps({"refused": str(outcome)}).encode())
            channel.close()
        if is_answer:
            self._answer(channel, outcome)

    def drop(self, channel: Channel, why: str, ending: Ending = Ending.LOST) -> None:
        if channel in self._answers:
            self._answer(channel, RankLostError("has died or left."))
        peer = self.peers.pop(channel, None)
        if peer is None:
            return channel.close()
        # A transfer that another rank of its job has joined is waiting for this one too.
        siblings = [each for each in self.peers.values() if each.job == peer.job]
        awaiting = [each for sibling in siblings for each in sibling.transfers if not each.has_met(peer)]
        for transfer in [*peer.transfers, *awaiting]:
            transfer.fail(ending, f"{peer} {why}")
        peer.close_reader()
        channel.close()
        self._regroup(peer.job)
        self.departed[peer.job] = None
        if len(self.departed) > _REMEMBERED:
            self.departed.popitem(last=False)

    def close(self) -> None:
        for peer in self.peers.values():
            peer.close_reader()
        for post in self.posts.values():
            post.close()
        self.peers.clear()
        self.partners.clear()

    def contacts(self) -> dict[str, str]:
        return {name: post.contact for name, post in self.posts.items()}

    def _dial(self, contacts: dict[str, str], link: str, name: str, timeout_secs: float, secret: str) -> Channel:
        failures = []
        for kind in ("socket", "nixl", "torch") if link == "auto" else (link,):
            try:
                if kind not in contacts:
                    raise ConnectionError(
                        f"it was not made with {'shared_group' if kind == 'torch' else 'network=True'}"
                    )
                if kind == "nixl" and (link == kind or extras.is_installed("nixl")):
                    self.open_nixl()
                if kind not in self.posts:
                    raise ConnectionError(
                        "this side has no shared_group" if kind == "torch" else "NIXL is not installed"
                    )
                # gloo's goes through the store, which may be slow, so it must not hold up the transfers.
                channel = self.posts[kind].dial(contacts[kind], timeout_secs) if kind == "torch" else None
                with self._progress.lock:
                    self._progress.check_open()
                    channel = channel or self.posts[kind].dial(contacts[kind], timeout_secs)
                    self._answers[channel] = None
                    channel.send(self._greeting(secret=secret))
                return channel
            except ConnectionError as error:
                failures.append(f"{kind}: {error}")
        raise RankLostError(f"connect: no link leads to {name}. {'; '.join(failures)}.")

    def _greeting(self, **more: str) -> bytes:
        return json.dumps({"job": self.job, "layout": self._home.layout, "memory": self._memory, **more}).encode()

    def _is_answered(self, channel: Channel) -> bool:
        return self._answers[channel] is not None or self._progress.is_closing

    def _answer(self, channel: Channel, outcome: Peer | Exception) -> None:
        self._answers[channel] = self._answers[channel] or outcome
        self._progress.notify()

    def _add(self, peer: Peer) -> Peer:
        self.peers[peer.channel] = peer
        self._regroup(peer.job)
        return peer

    def _regroup(self, job: str) -> None:
        """Two jobs that call each other at once have two channels. Either will do."""
        ranks = {peer.layout.rank: peer for peer in self.peers.values() if peer.job == job}
        self.partners.pop(job, None)
        if ranks and all(peer.num_partners == len(ranks) for peer in ranks.values()):
            self.partners[job] = list(ranks.values())
