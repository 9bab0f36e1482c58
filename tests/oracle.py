"""What the library must compute, in plain torch in one process. It imports nothing from the library."""

import torch
import torch.nn.functional as F


def local_experts(rank, num_ranks, num_experts):
    return torch.arange(num_experts).tensor_split(num_ranks)[rank].tolist()


def quantize(x, round_scale=False, use_ue8m0=False):
    """[T, H] to e4m3 [T, H] and a scale per 128 channels. A group with an infinity or a NaN becomes all NaN."""
    num_tokens, hidden = x.shape
    num_groups = -(-hidden // 128)
    groups = F.pad(x.float(), (0, -hidden % 128)).view(num_tokens, num_groups, 128)
    amax = groups.abs().amax(2, keepdim=True).clamp(min=1e-4)
    scales, factors = amax * torch.tensor(1 / 448), torch.full_like(amax, 448) / amax
    if round_scale:
        scales = torch.exp2(torch.ceil(torch.log2(scales.double()))).float()
        factors = 1 / scales
    is_finite = amax.isfinite()
    codes = torch.where(is_finite, (groups * factors).clamp(-448, 448), torch.nan).to(torch.float8_e4m3fn)
    scales = torch.where(is_finite, scales, torch.nan).squeeze(2)
    if use_ue8m0:
        exponents = (torch.log2(scales) + 127).nan_to_num(255).to(torch.uint8)
        scales = (
            F.pad(exponents, (0, -num_groups % 4)).flatten().view(torch.int32).view(num_tokens, -(-num_groups // 4))
        )
    return codes.flatten(1)[:, :hidden], scales


def _polynomial(x, coefficients):
    total = torch.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + torch.tensor(coefficient)
    return total


def _log2(size):
    mantissa, exponent = torch.frexp(size)
    m = 2 * mantissa - 1
    return (exponent - 1) + m * _polynomial(m, [1.4419656, -0.7096632, 0.4175958, -0.1962697, 0.0463854])


def _exp2(exponent):
    whole = torch.floor(exponent + 127) - 127
    return torch.exp2(whole) * _polynomial(exponent - whole, [1.0, 0.6930448, 0.2412802, 0.0522425, 0.0134267])


def logfmt(x):
    """What rows [N, H] are after a trip in LogFMT."""
    whole = x.shape[1] // 128 * 128
    groups = x[:, :whole].float().reshape(len(x), whole // 128, 128)
    size = groups.abs()
    top = size.amax(2, keepdim=True)
    high = _log2(top)
    low = torch.maximum(_log2(size.masked_fill(size == 0, 1).amin(2, keepdim=True)), high - 32)
    step = (high - low) / torch.full_like(high, 510)
    level = torch.floor((_log2(size) - low) * (torch.ones_like(step) / step) + 1.5).clamp(max=511)
    decoded = torch.where((level < 1) | (size == 0), 0, _exp2((level - 1) * step + low)).copysign(groups)
    is_encoded = (top < 1) & (top >= 2.0**-90) & (low < high)
    return torch.cat([torch.where(is_encoded, decoded, groups).flatten(1).to(x.dtype), x[:, whole:]], dim=1)


def arrivals(ids_by_rank, experts):
    """The (source rank, token) of every token that picks one of `experts`, in the order in which they are received."""
    return [
        (source, token)
        for source, ids in enumerate(ids_by_rank)
        for token, picks in enumerate(ids.tolist())
        if not set(picks).isdisjoint(experts)
    ]


def gather(tensors_by_rank, pairs):
    """The rows that (source rank, token) `pairs` name."""
    starts = [sum(map(len, tensors_by_rank[:source])) for source in range(len(tensors_by_rank))]
    index = torch.tensor([starts[source] + token for source, token in pairs], dtype=torch.long)
    dtype = tensors_by_rank[0].dtype
    if dtype.itemsize == 1:
        return torch.cat([tensor.view(torch.uint8) for tensor in tensors_by_rank])[index].view(dtype)
    return torch.cat(tensors_by_rank)[index]


def ordered_sum(terms, like):
    """Adds (rows [T, H], weights [T], mask [T]) terms in order in float32, and rounds once."""
    total = torch.zeros(like.shape)
    for rows, weights, mask in terms:
        total = torch.where(mask[:, None], total + rows.float() * weights[:, None], total)
    return total.to(like.dtype)


def sum_on_other_hosts(terms, host_of, rank):
    """Of a term for each rank, those of each other host become one, in the place of `rank`'s gateway there."""
    places = {peer: term for peer, term in enumerate(terms) if host_of[peer] == host_of[rank]}
    for host in set(host_of) - {host_of[rank]}:
        members = [peer for peer, each in enumerate(host_of) if each == host]
        outsiders = [peer for peer, each in enumerate(host_of) if each != host]
        theirs = [terms[peer] for peer in members]
        is_there = torch.stack([mask for _, _, mask in theirs]).any(0)
        places[members[outsiders.index(rank) % len(members)]] = ordered_sum(theirs, terms[0][0]), terms[0][1], is_there
    return [places[peer] for peer in sorted(places)]


def combine(outputs, ids, weights, wire=lambda rows: rows):
    """A low-latency combine, where `outputs[k]` [T, H] is what each token's pick k made of it."""
    return ordered_sum([(wire(rows), weights[:, k], ids[:, k] >= 0) for k, rows in enumerate(outputs)], outputs[0])


def combine_by_rank(outputs, ids, weights, num_ranks, num_experts, wire=lambda rows: rows, biases=()):
    """A combine that first sums, and rounds, on each expert's rank."""
    ones = torch.ones(len(ids))
    terms = [(bias, ones, ones > 0) for bias in biases]
    for rank in range(num_ranks):
        is_there = torch.isin(ids, torch.tensor(local_experts(rank, num_ranks, num_experts), dtype=ids.dtype))
        terms.append((wire(combine(outputs, ids.masked_fill(~is_there, -1), weights)), ones, is_there.any(1)))
    return ordered_sum(terms, outputs[0])
