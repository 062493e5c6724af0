"""The run's side of `harness control`. Rank 0 reads the requests, and the step's all-reduce tells the other ranks."""

from harness.diag.action_log import log_action
from harness.engine.observer import Observer, Requests, StepRecord
from harness.io.requests import RequestInbox
from harness.io.run_folder import DiagDir

STOPPED_BY = "harness control"


class UserRequests(Observer):
    def __init__(self, inbox: RequestInbox, diag: DiagDir) -> None:
        self._inbox, self._diag = inbox, diag
        self._taken: list[str] = []
        self.has_stopped = False

    def take(self) -> Requests:
        self._taken = self._inbox.pending()
        return Requests(**dict.fromkeys(self._taken, True))

    def on_step(self, record: StepRecord) -> None:
        for action in self._taken:
            if action != "trace":  # which is recorded with its findings
                record.notes.append(log_action(self._diag, record.step, action, by="request"))
        self.has_stopped |= "stop" in self._taken
        self._inbox.remove(self._taken)
        self._taken = []
