"""What a headroom and a floor mean: the tier and the size."""

# The least headroom of each tier above T4.
TIER_FROM = {"T1": 10.0, "T2": 4.0, "T3": 2.0}

TIER_MEANINGS = {
    "T4": "The standard path is within 2× of the floor. A new kernel competes with the vendor's.",
    "T3": "Winning usually takes asynchronous pipelines, warp specialisation or hand-placed "
    "tensor-core instructions.",
    "T2": "Winning usually takes shared-memory tiles, warp reductions, a one-pass algorithm or a "
    "better layout.",
    "T1": "The standard path usually makes several passes over HBM. Fuse it.",
}

MARGINAL_FROM_US = 50.0
OK_FROM_US = 200.0


def tier_of(headroom: float) -> str:
    return next((tier for tier, least in TIER_FROM.items() if headroom >= least), "T4")


def size_of(floor_us: float) -> str:
    if floor_us < MARGINAL_FROM_US:
        return "too_small"
    return "marginal" if floor_us < OK_FROM_US else "ok"
