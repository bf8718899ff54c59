"""Showing a run's progress, and recording its numbers and media.

logger.py        `Logger`: the base class, which sees to ranks, resumes and rollbacks.
json_lines.py    `JSONLines`: logs numbers to a text file.
tensor_board.py  `TensorBoard`: logs numbers and media to event files.
summaries.py     encodes each kind of media for TensorBoard.
event_file.py    encodes and reads the records of an event file.
progress.py      `Progress`: shows the step, the loss and the time left.
progress_bar.py  `progress_bar`: shows the progress of work outside a run.
run_loggers.py   `run_loggers`: the logs that a `train` command keeps in its run folder.
"""
