"""Everything that travels between the controller and a worker. A worker answers each command once, in order."""

from typing import Generic, Literal, TypeVar

import numpy as np
from msgspec import Struct

from suite.batch.groups import Array, Group, Image
from suite.common.checksums import Checksum
from suite.config.sampler_sizes import growth
from suite.losses.loss import HeadSpec, Loss
from suite.models.architecture import Architecture
from suite.rpc.usage import Usage

L = TypeVar("L", bound=Loss)


class Message(Struct, tag=True):
    pass


class Hello(Message):
    pool: str
    rank: int
    local_rank: int
    node: str
    pid: int


class Heartbeat(Message):
    pass


class Note(Message):
    """For the user's terminal."""

    text: str


class Failure(Message):
    text: str
    kind: Literal["config", "memory", "disk", "other"]


class Signalled(Message):
    """Slurm warns a job's steps, and not always its batch script."""

    number: int


class AskStacks(Message):
    """Answered at once with Stacks, outside the order of commands."""


class Stacks(Message):
    text: str


class DebuggerPrompt(Message):
    """A debugger in the worker waits for a line, which Typed brings outside the order of commands."""

    text: str


class Typed(Message):
    line: str


class Done(Message):
    pass


class Probe(Message):
    """Import the libraries and look for GPUs."""

    config: str  # JSON


class Probed(Message):
    gpus: int
    versions: dict[str, str]
    why_no_gpus: str | None = None  # on a machine whose GPUs torch cannot use


class Access(Struct):
    """All that it takes to open a channel."""

    address: str
    port: int
    secret: bytes


class Join(Message):
    """Select a device and form all groups."""

    gpu: int | None
    store: Access


class Load(Message):
    models: dict[str, str]  # folders, by each model's part in the run
    vocab: int  # the tokens that softmaxes cover
    checkpoint: str | None
    steps: int
    stop_tokens: tuple[int, ...]
    debug: bool = False  # stop in the debugger first
    images: bool = False  # prompts may have some
    judge_stop_tokens: tuple[int, ...] = ()
    dtype: str | None = None  # the run's precision, for a replica that may have another kind of device


class Publish(Message):
    """Sent to the train pool together with the rollout pool, where that lives and dies with it."""

    version: int
    everything: bool  # also the weights that training cannot change


class Snapshot(Message):
    """Have the trainer copy its weights to the host of its first rank, from where replicas fetch them."""

    version: int


class Serve(Message):
    """Start handing out this worker's snapshots. It is answered with Serving."""

    address: str  # to listen on, if the worker reaches the controller over loopback


class Serving(Message):
    access: Access
    device: str | None  # the GPU's name


class Prefetch(Message):
    """Copy a snapshot to this worker's host, outside the order of commands. Prefetched follows, even if that fails."""

    version: int
    sources: list[Access]  # to try in turn


class Prefetched(Message):
    version: int
    model: str = "policy"


class TakeWeights(Message):
    """Have a replica load a snapshot of this version, or of a later one."""

    version: int
    sources: list[Access]


class Completion(Struct):
    tokens: Array
    logprobs: Array
    truncated: bool
    experts: Array | None  # for all tokens but the last
    paused: bool = False  # it is unfinished, and a later request may go on from it

    @classmethod
    def unstarted(cls) -> "Completion":
        return cls(np.zeros(0, np.int32), np.zeros(0, np.float32), truncated=True, experts=None, paused=True)


class Request(Struct):
    key: int  # comes back with the result
    prompt: Array
    seeds: list[tuple[int, ...]]  # one per completion; with the run's seed, each gives its random numbers
    max_tokens: int
    images: tuple[Image, ...] = ()  # all whose marks stand in the prompt
    temperature: float | None = None  # in place of the run's; 0 takes the likeliest token
    drawn: list[Completion] = []  # for each seed, the paused completion to go on from; or none at all
    is_turn: bool = False  # of episodes: each completion is returned as it ends, and its keys are kept for the next
    after: tuple[int, int] | None = None  # the key and the sample of the turn that the prompt continues
    watched: bool = False  # its first completion's tokens are reported as they come

    @property
    def cache_tokens(self) -> int:
        """About as many as it claims at its start."""
        drawn = sum(len(each.tokens) for each in self.drawn)
        return len(self.prompt) + drawn + len(self.seeds) * growth(self.max_tokens)


class Generate(Message):
    """Sent to all ranks of a replica. The requests join the running ones, and results come as Progress.

    It is answered once the sampler is idle, or a further command for that sampler has come.
    """

    version: int
    requests: list[Request]
    model: str = "policy"
    pause: list[int] = []  # the keys of requests to return as they stand


class Sampled(Struct):
    key: int
    samples: list[int]  # which of the request's
    completions: list[Completion]
    prompt_experts: Array | None  # once for each request


class Progress(Message):
    model: str
    version: int  # of the weights that drew all that is new in it
    results: list[Sampled]
    room: int  # the cache's tokens that no unfinished request claims; negative while some wait for room
    received: int  # the `cache_tokens` of all requests so far
    drafts: dict[int, Array] = {}  # the tokens so far of watched requests, by key


class MicrobatchInput(Struct):
    """One microbatch, before it is laid out."""

    groups: list[Group]
    places: list[int]  # of its sequences in the whole batch
    targets: dict[str, Array]
    teacher: str = "teacher"  # whose states its sequences have, if the loss reads any


class Forward(Message, Generic[L]):
    """Return the head's outputs; or, given a loss, its sums; and given a step, also train on it."""

    model: str  # its part in the run
    microbatches: list[MicrobatchInput]
    head_spec: HeadSpec
    loss: L | None = None
    denominator: float = 1.0
    step: int | None = None
    dropout_step: int | None = None  # for a pass without gradients, the step whose dropout masks it draws
    step_tokens: int = 1  # that all ranks compute together
    batch: int = 0  # a teacher holds the hidden states under this number until they are delivered
    relayed: bool = False  # only the first rank of each data-parallel replica got the microbatches, and passes them on


class Forwarded(Message):
    outputs: list[Array] = []  # per microbatch
    sums: dict[str, tuple[float, float]] = {}
    grad_norm: float = 0.0
    lr: float = 0.0


class MixReference(Message):
    """Move the reference this share of the way to the policy."""

    share: float


class SendHead(Message):
    """Sent to the teachers' pools and the train pool together, as is Deliver."""

    teacher: str


class Transfer(Struct):
    """One sequence's hidden states, between two ranks of the teachers' link."""

    source: int
    target: int  # the first of those that compute the sequence's loss. It hands the others their part on the device.
    teacher: str
    place: int
    tokens: int


class Deliver(Message):
    transfers: list[Transfer]
    batch: int


class Save(Message):
    folder: str
    optimizer: bool
    overlap: bool  # copy to the host and write in the background, where there is room


class Commit(Message):
    """Finish the last Save, if all ranks have written their files."""

    wait: bool  # until they have


class Committed(Message):
    done: bool
    files: dict[str, Checksum] = {}  # that this rank wrote


class Measure(Message):
    """Form the groups that a run of these models would, and time a transfer within the pool and over each link."""

    size: int  # bytes
    models: dict[str, Architecture]


class Measured(Message):
    device: str
    rates: dict[str, float]  # bytes per second, by group
    outside_torch_bytes: int  # of the GPU's memory, once every group has been used; 0 on a CPU
    nccl_bytes: int  # the part of that which came with the groups


class Check(Message):
    """Run one of `hetsuite doctor`'s checks."""

    name: str


class Checked(Message):
    verdict: Literal["ok", "failed", "skipped"]
    text: str  # what was found; for a failure, also the fix


class Profile(Message):
    """Start or end torch's profiler. The worker's monitor does it."""

    step: int
    begin: bool


class Ping(Message):
    """For an idle worker, to show that it is not frozen."""


def phase_of(command: Message) -> str:
    if isinstance(command, Forward):
        part = command.model.partition(".")[0]
        return part if part in ("reference", "teacher", "reward") else "train"
    if isinstance(command, Publish | Snapshot | TakeWeights):
        return "publish"
    phases = {Generate: "generate", Deliver: "teacher", Save: "save", Commit: "save", Ping: "wait"}
    return phases.get(type(command), "start")


# Forward, of any loss, is a command too.
_Starting = Probe | Join | Measure | Check | Load | Serve | SendHead
_Sampling = Publish | Snapshot | TakeWeights | Generate | Ping
Command = _Starting | _Sampling | MixReference | Deliver | Save | Commit | Profile
Aside = AskStacks | Typed | Prefetch
Reply = Done | Probed | Measured | Checked | Serving | Forwarded | Committed
Notice = Hello | Usage | Heartbeat | Note | Failure | Signalled | Stacks | DebuggerPrompt | Progress | Prefetched
