"""A model's regions, and the times of the model as a whole."""

from dataclasses import dataclass

from harness.core.figures import counted

OPTIMISER = "optimiser"
COMPUTE, COLLECTIVE, COPY = "compute", "collective", "copy"


def region_name(kind: str, number: int) -> str:
    return kind if (kind, number) == (OPTIMISER, 1) else f"{kind}_{number}"


@dataclass(frozen=True)
class Traced:
    """What a profiler's trace says of a region."""

    time_us: float  # over all calls
    operator: str  # with its tensors' sizes, or else a kernel's name
    kind: str = COMPUTE
    made_up: tuple[str, ...] = ()  # what its task has, and the trace lacks
    uses_tf32: bool = False
    card: str = ""  # the name of the datasheet, if the trace's GPU has one


@dataclass(frozen=True)
class Region:
    name: str
    calls: int
    modules: str
    # It cannot change the ranking, so only eager is timed.
    is_minor: bool = False
    is_random: bool = False
    # Where a pattern can be a region or an epilogue, both cuts are measured. This names the
    # pattern's region, and says whether this one is of the cut that splits the pattern up.
    contest: str = ""
    is_split: bool = False
    cut_regions: int = 0  # how many regions its own cut has in the place of the other's
    phase: str = ""  # prefill or decode, in a call that generates
    # A region that is no task has no floor, and only the time that was seen where it ran.
    why_no_task: str = ""
    own_us: float | None = None  # of one call of a kernel of the model's own
    traced: Traced | None = None


@dataclass(frozen=True)
class RegionFile:
    region: Region
    text: str  # a task file
    obstacle: str = ""  # why there is none


@dataclass(frozen=True)
class Form:
    """One way to run a whole model."""

    name: str
    label: str
    is_ours: bool = False  # it runs as a package does
    has_kernels: bool = False
    is_graph: bool = False


FORMS = (
    EAGER := Form("eager", "eager"),
    COMPILED := Form("compiled", "torch.compile"),
    COMPILED_GRAPH := Form("compiled_graph", "torch.compile with CUDA graphs", is_graph=True),
    KERNELS := Form("kernels", "with kernels", True, True),
    KERNELS_GRAPH := Form("kernels_graph", "with kernels and CUDA graphs", True, True, True),
    PLAIN := Form("plain", "without kernels", True),
    PLAIN_GRAPH := Form("plain_graph", "without kernels, with CUDA graphs", True, is_graph=True),
)
BACKWARD = " (backward)"  # after the modules of a region in a backward pass
LEFT_TO_INDUCTOR = ("eager", "compile")  # as a region's kernel
OWN_FILES = "kernels/"  # the folder of a package that has the user's


def is_named(kernel: object) -> bool:
    """Returns whether a region's kernel is the user's: a function, or a file in the package."""
    return not isinstance(kernel, str) or kernel.startswith(OWN_FILES)


def without_masks(count: int) -> str:
    attentions = counted(count, "attention")
    return (
        f"The dense mask of {attentions} hides only the later keys, so is_causal takes its place."
    )


@dataclass(frozen=True)
class KernelUse:
    """What became of a kernel in a model."""

    region: str
    kernel: str
    places: dict[str, int]  # by FILE:LINE, in the graph that has the most
    calls: int  # from Python. A CUDA graph's replays are not seen
    backward_calls: int  # of its own backward pass
    left_alone: tuple[str, ...]  # why it is not used somewhere
    faults: tuple[str, ...]  # where it was wrong or failed

    @property
    def lines(self) -> list[str]:
        said = f"{self.region}: {self.kernel} is in no place"
        if self.places:
            where = ", ".join(f"{count} at {line}" for line, count in self.places.items())
            said = f"{self.region}: {self.kernel} matched ({where}), and has run {self.calls} times"
            said += f", and backward {self.backward_calls} times" if self.backward_calls else ""
        reasons = [f"  gave way: {why}" for why in self.faults]
        return [said, *reasons, *(f"  not used: {why}" for why in self.left_alone)]


@dataclass(frozen=True)
class ModelTime:
    """The time of one Form of a model."""

    name: str
    time_us: float | None = None  # of a call in a loop, with the host's share
    busy_us: float | None = None  # during which any kernel ran. None on a CPU
    error: float | None = None  # relative L2, against eager
    reason: str = ""  # why it has no time
    is_shared: bool = False  # another program was using the GPU
    low_us: float | None = None  # the ends of the time's 95% interval
    high_us: float | None = None
    uses: tuple[KernelUse, ...] = ()
    causal_masks: int = 0  # attentions that got `is_causal` in the place of a dense mask
