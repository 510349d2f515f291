"""A sampler at work: it decodes on its own, and reports each result as it comes."""

from collections.abc import Callable

from suite.rpc.messages import Generate, Progress
from suite.worker.inbox import Inbox
from suite.worker.rollout_role import RolloutRole

_DRAFT_TOKENS = 4  # between two reports on a watched request


class Decoding:
    def __init__(self, model: str, role: RolloutRole, inbox: Inbox, send: Callable[[Progress], None]) -> None:
        self._model, self.role, self._inbox, self._send = model, role, inbox, send
        self._received = 0

    def generate(self, command: Generate) -> None:
        """Until the sampler is idle, or the next command is for it."""
        sampler = self.role.sampler
        if command.requests or sampler.busy:
            self.role.wake(command.version)
        self._received += sum(request.cache_tokens for request in command.requests)
        sampler.add(command.requests)
        if command.pause:
            sampler.pause(set(command.pause))
        self._report(always=True)
        steps = 0
        while sampler.busy and not self.role.agreed(self._inbox.interrupts(self._model)):
            sampler.step()
            steps += 1
            self._report(with_drafts=steps % _DRAFT_TOKENS == 0)

    def pause(self) -> None:
        """Before new weights come. The controller sends the unfinished requests again, so their cache is rebuilt."""
        sampler = self.role.sampler
        if sampler.busy:
            sampler.pause(set(sampler.pending.open))
            self._report()
        sampler.forget()

    def _report(self, always: bool = False, with_drafts: bool = False) -> None:
        sampler = self.role.sampler
        results = sampler.pending.collect()
        watched = [each for each in sampler.pending.open.values() if each.request.watched] if with_drafts else []
        if self.role.reports and (results or watched or always):
            drafts = {each.request.key: sampler.draft(each) for each in watched}
            self._send(Progress(self._model, self.role.version or 0, results, sampler.room, self._received, drafts))
