from typing import NamedTuple


class Requests(NamedTuple):
    """What the callbacks of any rank have asked for, as `Run.take_requests` returns it. Read the fields by name.

    Attributes:
        checkpoint: Whether to save a checkpoint before the next step.
        stop: Whether to save and stop before the next step.
        unfinished: With `stop`, whether the run is to be resumed later. The loop should then raise `Preempted`.
        validation: Whether to validate before the next step.
        rollback: The number of steps to undo, or 0 for no rollback.
    """

    checkpoint: bool = False
    stop: bool = False
    unfinished: bool = False
    validation: bool = False
    rollback: int = 0


NO_REQUESTS = Requests()
