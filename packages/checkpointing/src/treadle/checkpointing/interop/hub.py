"""Getting a model from the Hugging Face hub: from its cache if that has it, and otherwise with one clear error."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

_LOG_IN = "run `hf auth login` or set HF_TOKEN"


def fetch_from_hub(repository: str, fetch: Callable[..., T]) -> T:
    """Return `fetch(local_files_only=True)`, or if that raises an OSError, `fetch(local_files_only=False)`.

    So what is in the cache loads with no connection. A download that fails is an OSError that says what to do.

    Args:
        repository: The hub id, for messages.
        fetch: A function of `huggingface_hub` or `transformers` with its other arguments bound, or one that calls them.
    """
    with suppress(OSError):
        return fetch(local_files_only=True)
    try:
        return fetch(local_files_only=False)
    except Exception as error:  # The hub's HTTP library, and so its errors, differ between its releases.
        if isinstance(error, ValueError) and not isinstance(error, OSError):
            raise  # The files came, and are wrong.
        raise _explained(repository, error) from error


def _explained(repository: str, error: BaseException) -> OSError:
    # Classes go by name, as this package does not depend on the hub's. transformers wraps them in errors of its own.
    kinds: set[str] = set()
    cause: BaseException | None = error
    while cause is not None:
        kinds |= {kind.__name__ for kind in type(cause).__mro__}
        cause = cause.__cause__
    reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    if "GatedRepoError" in kinds:
        return PermissionError(f"{repository} is gated. Accept its licence on its Hugging Face page, then {_LOG_IN}.")
    if "RevisionNotFoundError" in kinds:
        return FileNotFoundError(f"{repository} has no such revision. Give one of its branches, tags or commits.")
    if "RepositoryNotFoundError" in kinds:
        return FileNotFoundError(
            f"{repository} is neither a path here nor a hub repo that you can see. "
            f"Check the name; for a private repo, {_LOG_IN}."
        )
    if "EntryNotFoundError" in kinds and "LocalEntryNotFoundError" not in kinds:
        return FileNotFoundError(f"The hub repo {repository} lacks a file that is needed: {error}")
    return OSError(
        f"{repository} is not a path here, is not in the cache, and could not be downloaded ({reason}). "
        f"Check the connection, or run `hf download {repository} --local-dir FOLDER` elsewhere and pass that folder."
    )
