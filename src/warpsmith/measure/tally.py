"""Operations by unit, as a good kernel would do them rather than as the reference spells them.

A reference widens BF16 to FP32 before a product, where a kernel would not; and it computes a whole square of
scores before hiding half. So each intermediate carries the type that its values came from, and the region, such as
that square, that it is an elementwise function of. A mask shrinks the region, and with it all the work charged to it.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch

from warpsmith.measure.calls import Call
from warpsmith.measure.operations import SOFTMAXES, Cost, cost_of
from warpsmith.measure.triangles import share_kept, visible_share
from warpsmith.measure.units import Unit, matrix_unit


@dataclass(eq=False)
class _Region:
    share: float = 1.0
    operations: defaultdict[Unit, float] = field(default_factory=lambda: defaultdict(float))


@dataclass(frozen=True)
class _Origin:
    dtype: torch.dtype
    region: _Region | None = None


class Tally:
    def __init__(self) -> None:
        self._origins: WeakKeyDictionary[torch.UntypedStorage, _Origin] = WeakKeyDictionary()
        self._unmasked = _Region()
        self._regions = [self._unmasked]

    def note(self, call: Call) -> None:
        cost = cost_of(call)
        origin = self._multiply(call, cost) if cost.factors else self._inherit(call)
        operations = (origin.region or self._unmasked).operations
        operations[Unit.VECTOR] += cost.vector
        operations[Unit.SPECIAL] += cost.special
        if call.results:
            self._origins[call.result.untyped_storage()] = origin

    def total(self) -> dict[Unit, int]:
        sums = {unit: sum(region.share * region.operations.get(unit, 0) for region in self._regions) for unit in Unit}
        return {unit: round(amount) for unit, amount in sums.items() if amount}

    def _multiply(self, call: Call, cost: Cost) -> _Origin:
        origins = [self._origin(factor) for factor in cost.factors]
        # Integers beside floats are quantised weights, which a kernel converts to the floats' type.
        dtype = max((origin.dtype for origin in origins), key=lambda dtype: (dtype.is_floating_point, dtype.itemsize))
        dense = min((origin.region.share for origin in origins if origin.region), default=1.0)
        region = self._new_region()
        region.operations[matrix_unit(dtype)] += dense * cost.matrix
        if call.name == "baddbmm" and call.arguments.get("beta", 1):
            region.share = visible_share(call["self"], "bias")
        return _Origin(dtype if dtype.itemsize > 1 else torch.bfloat16, region)

    def _inherit(self, call: Call) -> _Origin:
        """The narrowest of the largest operands decides: a scale or a mask does not widen what it is applied to."""
        numbers = [operand for operand in call.operands if operand.dtype != torch.bool] or call.operands
        if not call.elementwise:
            numbers = numbers[:1]  # the rest are indices or parameters
        size = max(operand.numel() for operand in numbers)
        largest = [operand for operand in numbers if operand.numel() == size]
        dtype = min((self._origin(operand).dtype for operand in largest), key=_width)
        if call.name in ("tril", "triu"):
            carrier, region = largest[0], self._origin(largest[0]).region or self._new_region()
        elif call.elementwise or call.name in SOFTMAXES:
            regions = ((operand, self._origin(operand).region) for operand in largest)
            found = next(((operand, region) for operand, region in regions if region), None)
            if found is None:
                return _Origin(dtype)
            carrier, region = found
        else:
            return _Origin(dtype)
        region.share = min(region.share, share_kept(call, carrier))
        return _Origin(dtype, region if carrier.numel() == call.result.numel() else None)

    def _origin(self, tensor: torch.Tensor) -> _Origin:
        origin = self._origins.get(tensor.untyped_storage())
        if origin is None:
            return _Origin(tensor.dtype)
        narrower = origin.dtype.itemsize < tensor.itemsize
        return origin if narrower else _Origin(tensor.dtype, origin.region)

    def _new_region(self) -> _Region:
        self._regions.append(_Region())
        return self._regions[-1]


def _width(dtype: torch.dtype) -> tuple[int, bool]:
    return dtype.itemsize, not dtype.is_floating_point
