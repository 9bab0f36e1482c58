"""Where a cache's bytes lie, read from its tensors' strides; and whether two caches hold the same thing."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from deep_ep_py.exchange.checks import address_of, check_int
from deep_ep_py.kv.groups import MAX_TOKENS, CacheGroup, Geometry, Layer
from deep_ep_py.layout import MAX_BUFFER_BYTES, MAX_RANKS

HEADS = 2  # the dimension that has them, in a region with four


class Region(NamedTuple):
    """A tensor whose first dimension is the blocks."""

    layer: int
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    storage: int
    offset: int
    num_heads: int  # over all ranks, or 0 if every rank has all of it

    def extent(self, first_dim: int = 0) -> int:
        """The bytes from its first to its last; with `first_dim` 1, of one block."""
        steps = zip(self.shape[first_dim:], self.strides[first_dim:], strict=True)
        return self.itemsize + sum((size - 1) * stride for size, stride in steps)

    def content(self) -> dict[str, Any]:
        """What both sides of a transfer must agree on."""
        shape = [size for dim, size in enumerate(self.shape) if dim and not (self.num_heads and dim == HEADS)]
        return {"dtype": self.dtype, "block shape": shape, "number of KV heads over all ranks": self.num_heads}


class GroupLayout(NamedTuple):
    geometry: Geometry
    regions: tuple[Region, ...]

    @property
    def num_blocks(self) -> int:
        return min(region.shape[0] for region in self.regions)


class CacheLayout(NamedTuple):
    """One rank's cache. It travels as JSON."""

    groups: tuple[GroupLayout, ...]
    storage_bytes: tuple[int, ...]
    num_layers: int
    rank: int = 0
    num_ranks: int = 1

    @classmethod
    def from_json(cls, fields: Any) -> "CacheLayout":
        """Raises TypeError or ValueError unless every region lies in its storage."""
        groups, storage_bytes, num_layers, rank, num_ranks = fields
        layout = cls(
            tuple(_group_from_json(*group) for group in groups),
            _sizes(storage_bytes),
            check_int("its number of layers", num_layers, 1, MAX_TOKENS),
            check_int("its rank", rank, 0, check_int("its number of ranks", num_ranks, 1, MAX_RANKS) - 1),
            num_ranks,
        )
        for region in (region for group in layout.groups for region in group.regions):
            _check_region(region, num_ranks, "a tensor")
            storage = check_int("a tensor's storage", region.storage, 0, len(storage_bytes) - 1)
            if region.offset + region.extent() > storage_bytes[storage]:
                raise ValueError("a tensor reaches past its storage")
        return layout


def heads_of(num_heads: int, rank: int, num_ranks: int) -> range:
    """Where ranks outnumber heads, several have the same one."""
    first = rank * num_heads // num_ranks
    return range(first, first + max(1, num_heads // num_ranks))


def describe(
    groups: Sequence[CacheGroup], rank: int = 0, num_ranks: int = 1, has_heads: bool = True
) -> tuple[CacheLayout, list[torch.UntypedStorage]]:
    """Without `has_heads`, `num_heads` is not checked, as the number of ranks is not known yet."""
    storages: dict[int, tuple[int, torch.UntypedStorage]] = {}
    layouts = []
    for index, group in enumerate(groups):
        regions = []
        for layer, entry in enumerate(group.layers):
            name = f"Layer {layer} of group {index}"
            for tensor in _block_tensors(entry, group.block_tokens, name):
                storage = tensor.untyped_storage()
                number, _ = storages.setdefault(storage.data_ptr(), (len(storages), storage))
                if storage.nbytes() > storages[storage.data_ptr()][1].nbytes():
                    storages[storage.data_ptr()] = number, storage
                size = tensor.element_size()
                total_heads = group.num_heads if has_heads else None
                region = Region(
                    layer,
                    str(tensor.dtype).removeprefix("torch."),
                    size,
                    tuple(tensor.shape),
                    tuple(stride * size for stride in tensor.stride()),
                    number,
                    address_of(name, tensor) - storage.data_ptr(),
                    (total_heads or tensor.shape[HEADS] * num_ranks) if tensor.dim() == 4 else 0,
                )
                regions.append(_check_region(region, num_ranks, name))
        if not regions:
            raise ValueError(f"Group {index} has no tensors.")
        layouts.append(GroupLayout(group.geometry, tuple(regions)))
    found = [storage for _, storage in storages.values()]
    if len(devices := {str(storage.device) for storage in found}) > 1 or found[0].device.type not in ("cpu", "cuda"):
        raise ValueError(f"The cache is on {' and '.join(sorted(devices))}, but must be on the CPU or on one GPU.")
    num_layers = max(len(group.layers) for group in groups)
    return CacheLayout(tuple(layouts), tuple(each.nbytes() for each in found), num_layers, rank, num_ranks), found


def difference(ours: CacheLayout, theirs: CacheLayout) -> str | None:
    """The first thing that keeps the two from exchanging blocks. Strides, sizes and the split of heads may differ."""
    for what, here, there in _facts(ours, theirs):
        if here != there:
            hint = " If heads are replicated, pass num_heads to CacheGroup." * ("heads" in what)
            return f"{what} is {here} here, but {there} there.{hint}"
    return None


def _facts(ours: CacheLayout, theirs: CacheLayout) -> Iterator[tuple[str, Any, Any]]:
    yield "the number of groups", len(ours.groups), len(theirs.groups)
    yield "the number of layers", ours.num_layers, theirs.num_layers
    for index, (here, there) in enumerate(zip(ours.groups, theirs.groups, strict=True)):
        for name, own, other in zip(Geometry._fields, here.geometry, there.geometry, strict=True):
            yield f"group {index}'s {name}", own, other
        layers = [[region.layer for region in group.regions] for group in (here, there)]
        for layer in sorted({*layers[0], *layers[1]}) if layers[0] != layers[1] else ():
            yield (
                f"the number of tensors in layer {layer} of group {index}",
                layers[0].count(layer),
                layers[1].count(layer),
            )
        yield f"the order of group {index}'s layers", layers[0], layers[1]
        for own_region, other_region in zip(here.regions, there.regions, strict=True):
            where = f"in layer {own_region.layer} of group {index}, the"
            for (name, value), other_value in zip(
                own_region.content().items(), other_region.content().values(), strict=True
            ):
                yield f"{where} {name}", value, other_value
            yield f"{where} size of an element", own_region.itemsize, other_region.itemsize


def _block_tensors(entry: Layer, block_tokens: int, name: str) -> Iterator[torch.Tensor]:
    """The entry's tensors, each with its blocks first, and with K apart from V."""
    for tensor in entry if isinstance(entry, Sequence) else (entry,):
        if tensor is None:
            continue
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} has a {type(tensor).__name__}, but must have tensors or None.")
        shape = list(tensor.shape)
        if not (1 <= len(shape) <= 4 or (len(shape) == 5 and 2 in shape[:2])):
            raise ValueError(f"{name} has shape {shape}, which is not one of CacheGroup's layouts.")
        if len(shape) == 5 and shape[:2] == [2, 2]:
            raise ValueError(f"{name} has shape {shape}, which does not show where the blocks are. Pass (K, V).")
        if len(shape) >= 4 and shape[-3] != block_tokens and (shape[-2] == block_tokens or block_tokens % shape[-3]):
            raise ValueError(
                f"{name} has shape {shape}, but must end in ({block_tokens} tokens, heads, dim). "
                "If its heads come before its tokens, pass tensor.transpose(-3, -2)."
            )
        yield from tensor.detach().unbind(shape.index(2)) if len(shape) == 5 else (tensor,)


def _check_region(region: Region, num_ranks: int, name: str) -> Region:
    shape, strides = region.shape, region.strides
    if not 1 <= len(shape) == len(strides) <= 4 or 0 in shape or bool(region.num_heads) != (len(shape) == 4):
        raise ValueError(f"{name} has shape {list(shape)}, which holds no blocks.")
    is_dense = len(shape) == 1 or shape[-1] == 1 or strides[-1] == region.itemsize
    if not is_dense or any(size > 1 and not stride for size, stride in zip(shape, strides, strict=True)):
        raise ValueError(f"{name} has byte strides {strides}, but its last dimension must be contiguous, and none 0.")
    if num_heads := region.num_heads:
        divides = not max(num_heads, num_ranks) % min(num_heads, num_ranks)
        if not divides or shape[HEADS] != len(heads_of(num_heads, 0, num_ranks)):
            raise ValueError(
                f"{name} has {shape[HEADS]} heads, which is not an even share of {num_heads} over {num_ranks} ranks."
            )
    return region


def _sizes(values: Any) -> tuple[int, ...]:
    return tuple(check_int("a size", value, 0, MAX_BUFFER_BYTES) for value in values)


def _group_from_json(geometry: Any, regions: Any) -> GroupLayout:
    parsed = []
    for layer, dtype, itemsize, shape, strides, *rest in regions:
        layer, itemsize, storage, offset, num_heads = _sizes([layer, itemsize, *rest])
        parsed.append(
            Region(layer, str(dtype)[:32], itemsize, _sizes(shape), _sizes(strides), storage, offset, num_heads)
        )
    return GroupLayout(Geometry(*geometry), tuple(parsed))
