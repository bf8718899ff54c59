"""Fetching a model's files from the Hugging Face hub."""

from pathlib import Path

from huggingface_hub import HfApi, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from treadle.videotokenizer.loading.layouts import EXPECTED, pick_files


def fetch(repo: str, part: str | None, *, ema: bool, revision: str | None) -> list[Path]:
    """The files that make the model. If the cache has them, no connection is made."""

    def cached(name: str) -> Path | None:
        found = try_to_load_from_cache(repo, name, revision=revision)
        return Path(found) if isinstance(found, str) else None

    # Archives hold averaged weights. That they are in the cache must not hide the repo's raw ones.
    if names := pick_files(lambda name: cached(name) is not None and (ema or not name.endswith(".jit")), part, ema=ema):
        return [path for path in map(cached, names) if path]
    api = HfApi()
    try:
        listed = api.list_repo_files(repo, revision=revision)
        names = pick_files(lambda name: name in listed and not name.endswith(".txt"), part, ema=ema)
        files = [Path(api.hf_hub_download(repo, name, revision=revision)) for name in names or ()]
    except GatedRepoError as error:
        raise PermissionError(
            f"{repo} is gated. Accept its licence on its Hugging Face page, then run `hf auth login` or set HF_TOKEN."
        ) from error
    except RevisionNotFoundError as error:
        raise FileNotFoundError(f"{repo} has no revision {revision!r}.") from error
    except RepositoryNotFoundError as error:
        raise FileNotFoundError(
            f"{repo} is neither a path here nor a hub repo that you can see. "
            "Check the name; for a private repo, run `hf auth login` or set HF_TOKEN."
        ) from error
    except Exception as error:  # The hub's HTTP library, and so its errors, differ between its releases.
        reason = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        raise OSError(
            f"{repo} is not a path here, is not in the cache, and could not be downloaded ({reason}). "
            f"Check the connection, or run `hf download {repo} --local-dir FOLDER` elsewhere and pass that folder."
        ) from error
    if not files:
        raise FileNotFoundError(f"The hub repo {repo} holds no tokenizer. It needs {EXPECTED}.")
    return files
