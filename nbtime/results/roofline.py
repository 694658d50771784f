"""The roofline model: a machine's peak rates, and the least time they allow for some work."""

from dataclasses import dataclass
from typing import Literal

Bound = Literal["compute", "memory", "overhead"]
#: Overhead bounds a call whose work would fit in this many empty calls, and in this share of it.
OVERHEAD_CALLS, OVERHEAD_SHARE = 4, 0.5


@dataclass(frozen=True, kw_only=True)
class Ceiling:
    """The rates of a large matrix product and a large copy. None where not measured."""

    device: str
    #: None for work with no FLOPs, which needs no product.
    dtype: str | None = None
    threads: int | None = None
    #: A lower precision that torch's settings allowed, such as `tf32`.
    precision: str | None = None
    flops_per_s: float | None = None
    bytes_per_s: float | None = None
    #: What a call takes with next to no work in it.
    call_s: float = 0.0

    def floors(self, flops: float | None, nbytes: float) -> dict[Bound, float] | None:
        """The seconds that the arithmetic and the traffic would each take at these rates."""
        if not self.bytes_per_s or (flops and not self.flops_per_s):
            return None
        compute_s = flops / self.flops_per_s if flops and self.flops_per_s else 0.0
        return {"compute": compute_s, "memory": nbytes / self.bytes_per_s}

    def bound(self, floors: dict[Bound, float], calls: float, time_s: float) -> Bound:
        limit = max(floors, key=floors.__getitem__)
        is_small = floors[limit] < OVERHEAD_CALLS * self.call_s * calls
        return "overhead" if is_small and floors[limit] < OVERHEAD_SHARE * time_s else limit
