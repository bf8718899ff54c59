from typing import NamedTuple


class Requests(NamedTuple):
    """What any rank has asked for, as `Run.take_requests` returns it. Read the fields by name.

    Attributes:
        unfinished: With `stop`: the run has further to go, so its process should exit as `Preempted`.
        rollback: The number of bad steps to go back over, or 0.
    """

    checkpoint: bool = False
    stop: bool = False
    unfinished: bool = False
    validation: bool = False
    rollback: int = 0


NO_REQUESTS = Requests()
