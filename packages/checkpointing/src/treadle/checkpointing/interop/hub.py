"""Getting a model from the Hugging Face hub: from its cache if that has it, and otherwise with one clear error."""

import errno
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from treadle.checkpointing.errors import is_out_of_memory

T = TypeVar("T")

_LOG_IN = "run `hf auth login` or set HF_TOKEN"
_OF_THE_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def fetch_from_hub(repository: str, fetch: Callable[..., T]) -> T:
    """Run a Hugging Face download so that the local cache is tried first, and a failure says what to do.

    This calls `fetch(local_files_only=True)`, so a cached model loads without a connection. If the cache lacks a
    file, it calls `fetch(local_files_only=False)`.

    Args:
        repository: The hub id, which is used only in error messages.
        fetch: A function that takes `local_files_only`, such as `functools.partial(snapshot_download, repository)`.

    Returns:
        What `fetch` returns.

    Raises:
        PermissionError: The repository is gated, or the hub refuses your token.
        FileNotFoundError: The repository, the revision or a file does not exist.
        OSError: The download failed for another reason, such as a lost connection or a full disk.
    """
    with suppress(OSError, AttributeError):  # transformers 4 raises the second for weights that are not in the cache.
        return fetch(local_files_only=True)
    try:
        return fetch(local_files_only=False)
    except Exception as error:  # The hub's HTTP library, and so its errors, differ between its releases.
        if is_out_of_memory(error) or (isinstance(error, ValueError) and not isinstance(error, OSError)):
            raise  # The files came, and are wrong or too large.
        raise _explained(repository, error) from error


def _explained(repository: str, error: BaseException) -> OSError:
    # Classes go by name, as this package does not depend on the hub's. transformers wraps them in errors of its own.
    causes: list[Any] = [error]
    while causes[-1].__cause__ is not None:
        causes.append(causes[-1].__cause__)
    kinds = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
    response = next((each.response for each in causes if getattr(each, "response", None) is not None), None)
    status = getattr(response, "status_code", 0)
    reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    where = getattr(response, "url", reason)
    if "GatedRepoError" in kinds:
        return PermissionError(f"{repository} is gated. Accept its licence on its Hugging Face page, then {_LOG_IN}.")
    if "RevisionNotFoundError" in kinds:
        return FileNotFoundError(f"{repository} has no such revision. Give one of its branches, tags or commits.")
    if "RepositoryNotFoundError" in kinds:
        return FileNotFoundError(
            f"{repository} is neither a path here nor a hub repo that you can see. "
            f"Check the name; for a private repo, {_LOG_IN}."
        )
    if status in (401, 403):
        return PermissionError(f"The hub refused {repository} (HTTP {status}). To give a token for it, {_LOG_IN}.")
    was_told = "EntryNotFoundError" in kinds and "LocalEntryNotFoundError" not in kinds
    if was_told or type(error) is FileNotFoundError or "does not appear to have" in reason:  # transformers' words.
        return FileNotFoundError(f"The hub repo {repository} lacks a file that is needed: {where}")
    if status == 404:
        return FileNotFoundError(f"The hub has no {repository}, or not the file or revision asked for (HTTP 404).")
    if status >= 400:
        return OSError(f"The hub could not serve {repository} (HTTP {status}). Try again later.")
    for cause in causes:
        if isinstance(cause, OSError) and (cause.errno in _OF_THE_DISK or (cause.strerror and cause.filename)):
            return OSError(f"Cannot store {repository} in the hub's cache: {cause.strerror}. Set HF_HOME to move that.")
    return OSError(
        f"{repository} is not a path here, is not in the cache, and could not be downloaded ({reason}). "
        f"Check the connection, or run `hf download {repository} --local-dir FOLDER` elsewhere and pass that folder."
    )
