"""The same jobs in torch operations over an all-to-all, written to be fast.

A token crosses to a rank once, large tensors are allocated once, rows move as wide words, and sums are fused.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F


class TorchTransport:
    def __init__(self, group=None):
        self.group = group

    def counts(self, mine):
        theirs = torch.empty_like(mine)
        dist.all_to_all_single(theirs, mine, group=self.group)
        return theirs

    def rows(self, out, rows, out_counts, counts):
        dist.all_to_all_single(out.view(torch.uint8), rows.view(torch.uint8), out_counts, counts, group=self.group)
        return out


class MpiTransport:
    def __init__(self, comm):
        self.comm = comm

    def counts(self, mine):
        theirs = torch.empty_like(mine)
        self.comm.Alltoall(mine.numpy(), theirs.numpy())
        return theirs

    def rows(self, out, rows, out_counts, counts):
        width = rows.shape[1] * rows.itemsize
        self.comm.Alltoallv(
            [rows.view(torch.uint8).numpy(), [count * width for count in counts]],
            [out.view(torch.uint8).numpy(), [count * width for count in out_counts]],
        )
        return out


def transports(ranks):
    if ranks.device.type == "cuda":
        return {"torch + NCCL": TorchTransport(dist.new_group(backend="nccl"))}
    return {"torch + gloo": TorchTransport()} | ({"torch + MPI": MpiTransport(ranks.comm)} if ranks.comm else {})


def quantize(x):
    """e4m3 rows and their scales. A short last group is padded."""
    if x.shape[1] % 128:
        x = F.pad(x, (0, -x.shape[1] % 128))
    groups = x.view(len(x), -1, 128)
    scales = groups.abs().amax(2, keepdim=True).float().clamp_(min=1e-4).mul_(1 / 448)
    return groups.float().div_(scales).to(torch.float8_e4m3fn).flatten(1), scales.squeeze(2)


class _Peer:
    def __init__(self, transport, rank, num_ranks, shape):
        self.transport, self.rank, self.num_ranks, self.shape = transport, rank, num_ranks, shape
        self.num_local = shape.num_experts // num_ranks

    def _route(self, ids):
        """Which ranks get each token [R, T], the tokens in sending order, and the counts to send and to receive."""
        is_sent = ids.new_zeros(self.num_ranks, len(ids), dtype=torch.bool).scatter_(0, (ids // self.num_local).T, True)
        counts = is_sent.sum(1)
        return is_sent, is_sent.nonzero()[:, 1], counts.tolist(), self.transport.counts(counts).tolist()

    def _send(self, rows, out_counts, counts):
        return self.transport.rows(rows.new_empty(sum(out_counts), rows.shape[1]), rows, out_counts, counts)


class LowLatencyPeer(_Peer):
    """FP8 dispatch onto [L, R*C, H] rows with column-major scales, and a weighted combine."""

    def __init__(self, transport, rank, num_ranks, shape, max_tokens, device):
        super().__init__(transport, rank, num_ranks, shape)
        self.room, self.groups = num_ranks * max_tokens, -(-shape.hidden // 128)
        self.recv_x = torch.empty(self.num_local * self.room, self.groups * 8, dtype=torch.complex128, device=device)
        self.scales = torch.empty(self.num_local, self.groups, self.room, device=device).transpose(1, 2)

    def dispatch(self, x, ids):
        codes, scales = quantize(x)
        _, tokens, counts, recv_counts = self._route(ids)
        extras = torch.cat([scales.view(torch.int32), ids.int()], dim=1)
        extras = F.pad(extras, (0, -extras.shape[1] % 4)).view(torch.complex128)
        records = torch.cat([codes.view(torch.complex128), extras], dim=1)
        received = self._send(records.index_select(0, tokens), recv_counts, counts)

        extras = received[:, self.groups * 8 :].view(torch.int32)
        local = extras[:, self.groups : self.groups + ids.shape[1]] - self.rank * self.num_local
        record, pick = ((local >= 0) & (local < self.num_local)).nonzero().unbind(1)
        expert = local[record, pick].long()
        is_picked = local.new_zeros(len(local), self.num_local).index_put_((record, expert), local.new_ones(()))
        place = is_picked.cumsum(0)[record, expert] - 1
        rows = expert * self.room + place
        self.recv_x.index_copy_(0, rows, received[:, : self.groups * 8].index_select(0, record))
        self.scales[expert, place] = extras[:, : self.groups].view(torch.float32).index_select(0, record)
        recv_x = self.recv_x.view(torch.float8_e4m3fn).view(self.num_local, self.room, -1)
        ends = torch.searchsorted(record, record.new_tensor(recv_counts).cumsum(0)).tolist()
        return (recv_x, self.scales), is_picked.sum(0), (rows, [b - a for a, b in zip([0, *ends], ends, strict=False)])

    def combine(self, y, ids, weights, handle):
        rows, counts = handle
        owners = (ids // self.num_local).flatten()
        back_counts = torch.bincount(owners, minlength=self.num_ranks).tolist()
        returned = self._send(y.flatten(0, 1).index_select(0, rows), back_counts, counts)
        places = owners.argsort(stable=True).argsort().view_as(ids)
        return F.embedding_bag(places, returned, mode="sum", per_sample_weights=weights.to(y.dtype))


class HighThroughputPeer(_Peer):
    """Dispatch onto one row per token, with local ids and weights, and an unweighted combine."""

    def dispatch(self, x, ids, weights):
        is_sent, tokens, counts, recv_counts = self._route(ids)
        recv_x = self._send(x.index_select(0, tokens), recv_counts, counts)
        picks = torch.cat([ids.int(), weights.view(torch.int32)], dim=1).index_select(0, tokens)
        recv_ids, recv_weights = self._send(picks, recv_counts, counts).chunk(2, dim=1)
        local = recv_ids.long() - self.rank * self.num_local
        is_away = (local < 0) | (local >= self.num_local)
        local.masked_fill_(is_away, -1)
        per_expert = torch.bincount(local.flatten() + 1, minlength=self.num_local + 1)[1:].tolist()
        recv_weights = recv_weights.view(torch.float32).masked_fill(is_away, 0)
        return recv_x, local, recv_weights, per_expert, (is_sent, tokens, counts, recv_counts)

    def repeat(self, x, handle):
        _, tokens, counts, recv_counts = handle
        return self._send(x.index_select(0, tokens), recv_counts, counts)

    def combine(self, y, handle):
        is_sent, tokens, counts, recv_counts = handle
        sizes = is_sent.sum(0)
        returned = self._send(y, counts, recv_counts)
        return F.embedding_bag(tokens.argsort(stable=True), returned, sizes.cumsum(0) - sizes, mode="sum")
