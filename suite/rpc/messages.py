"""Everything that travels between the controller and a worker. A worker answers each command once, in order."""

from typing import Generic, Literal, TypeVar

from msgspec import Struct

from suite.batch.groups import Array, Group, Image
from suite.common.checksums import Checksum
from suite.losses.loss import HeadSpec, Loss
from suite.models.architecture import Architecture
from suite.rpc.usage import Usage

L = TypeVar("L", bound=Loss)
ModelName = Literal["policy", "reference", "critic", "teacher", "reward"]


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


class StoreAccess(Struct):
    address: str
    port: int
    secret: bytes


class Join(Message):
    """Select a device and form all groups."""

    gpu: int | None
    store: StoreAccess


class Load(Message):
    models: dict[str, str]  # folders, by ModelName
    vocab: int  # the tokens that softmaxes cover
    checkpoint: str | None
    steps: int
    stop_tokens: tuple[int, ...]
    debug: bool = False  # stop in the debugger first
    images: bool = False  # prompts may have some


class Publish(Message):
    """Sent to the train and the rollout pool together."""

    version: int
    everything: bool  # also the weights that training cannot change


class Request(Struct):
    key: int  # comes back with the result
    prompt: Array
    seeds: list[tuple[int, ...]]  # one per completion; with the run's seed, each gives its random numbers
    max_tokens: int
    images: tuple[Image, ...] = ()  # all whose marks stand in the prompt
    temperature: float | None = None  # in place of the run's; 0 takes the likeliest token

    @property
    def cache_tokens(self) -> int:
        return len(self.prompt) + len(self.seeds) * self.max_tokens


class Generate(Message):
    """Sent to all ranks of a replica. The requests join those that earlier calls left unfinished."""

    version: int
    requests: list[Request]
    steps: int | None = None  # decode at most this many tokens of each; None: until all have finished
    model: Literal["policy", "teacher"] = "policy"


class Completion(Struct):
    tokens: Array
    logprobs: Array
    truncated: bool
    experts: Array | None


class Sampled(Struct):
    key: int
    completions: list[Completion]
    prompt_experts: Array | None


class Generated(Message):
    results: list[Sampled]  # the requests whose last completion ended during this call
    room: int  # the cache's tokens that no unfinished request claims; negative while some wait for room


class MicrobatchInput(Struct):
    """One microbatch, before it is laid out."""

    groups: list[Group]
    places: list[int]  # of its sequences in the whole batch
    targets: dict[str, Array]


class Forward(Message, Generic[L]):
    """Return the head's outputs; or, given a loss, its sums; and given a step, also train on it."""

    model: ModelName
    microbatches: list[MicrobatchInput]
    head_spec: HeadSpec
    loss: L | None = None
    denominator: float = 1.0
    step: int | None = None
    dropout_step: int | None = None  # for a pass without gradients, the step whose dropout masks it draws
    step_tokens: int = 1  # that all ranks compute together
    batch: int = 0  # a teacher holds the hidden states under this number until they are delivered


class Forwarded(Message):
    outputs: list[Array] = []  # per microbatch
    sums: dict[str, tuple[float, float]] = {}
    grad_norm: float = 0.0
    lr: float = 0.0


class MixReference(Message):
    """Move the reference this share of the way to the policy."""

    share: float


class SendHead(Message):
    """Sent to the teacher and the train pool together, as is Deliver."""


class Transfer(Struct):
    source: int  # a teacher rank
    target: int  # a train rank
    places: list[int]
    sizes: list[int]  # each sequence's scored tokens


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


def phase_of(command: Message) -> str:
    if isinstance(command, Forward):
        frozen = {"reference": "reference", "teacher": "teacher", "reward": "reward"}
        return frozen.get(command.model, "train")
    phases = {Generate: "generate", Publish: "publish", Deliver: "teacher", Save: "save", Commit: "save"}
    return phases.get(type(command), "start")


# Forward, of any loss, is a command too.
_Starting = Probe | Join | Measure | Check | Load | SendHead
Command = _Starting | Publish | Generate | MixReference | Deliver | Save | Commit | Profile
Aside = AskStacks | Typed
Reply = Done | Probed | Measured | Checked | Generated | Forwarded | Committed
Notice = Hello | Usage | Heartbeat | Note | Failure | Signalled | Stacks | DebuggerPrompt
