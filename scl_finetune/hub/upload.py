"""The one way to the Hub: check access first, stay private unless asked, and upload an allow-list."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError

from ..config import read_config
from ..errors import SCLError, first_line
from ..manifest import MODEL_FILES, SETTINGS_FILE, model_files
from ..model.load import Checkpoint
from ..record import METRICS, SETTINGS, RunFolder
from .card import Facts, is_hub_name, model_card

FILES_WITH_PATHS = ("config.json", "tokenizer_config.json", "adapter_config.json")


class Repository(NamedTuple):
    name: str
    existed: bool


@contextmanager
def _asking_hub(name: str) -> Iterator[None]:
    try:
        yield
    except SCLError:
        raise
    except HFValidationError as error:
        raise SCLError(
            f"{name!r} cannot name a repository. Use NAME or OWNER/NAME, with letters, digits, - _ and dots."
        ) from error
    except HfHubHTTPError as error:
        status = error.response.status_code
        way_out = (
            "Run `hf auth login` with a token that may write there." if status in (401, 403) else "Try again later."
        )
        raise SCLError(f"The push to {name} failed: the Hub answered {status}. {way_out}") from None
    except Exception as error:  # the client's transport errors share no base with OSError
        raise SCLError(f"The push to {name} failed: {first_line(error).rstrip('.')}. Check the connection.") from error


def open_repository(name: str, public: bool = False, token: str | None = None) -> Repository:
    """Create the repository, or check that the one there is may be written to and is as private as was asked."""
    api = HfApi(token=token)
    with _asking_hub(name):
        try:
            return Repository(api.create_repo(name, private=not public).repo_id, existed=False)
        except HfHubHTTPError as error:
            # A token may be allowed to write to a repository and not to create one.
            if error.response.status_code != 409 and not (error.response.status_code == 403 and "/" in name):
                raise
        name = name if "/" in name else f"{api.whoami()['name']}/{name}"
        api.auth_check(name, write=True)
        if not public and not api.model_info(name).private:
            raise SCLError(
                f"{name} exists and is public. To push there, add --public (hub_private_repo=False in Python)."
            )
        return Repository(name, existed=True)


def _without_paths(content: Any) -> Any:
    if not isinstance(content, dict):
        return content

    def is_local(key: str, value: Any) -> bool:
        names_file = key.endswith(("_file", "_dir")) or (key.endswith("name_or_path") and not is_hub_name(str(value)))
        return isinstance(value, str) and names_file

    return {key: _without_paths(value) for key, value in content.items() if not is_local(key, value)}


def upload(
    folder: Path,
    repository: Repository,
    facts: Facts,
    message: str | None = None,
    token: str | None = None,
    revision: str | None = None,
) -> Any:
    """One commit, so that a push that fails leaves the repository as it was."""
    contents: dict[str, Path | bytes] = {"README.md": model_card(repository.name, facts).encode()}
    for path in model_files(folder):
        name = path.relative_to(folder).as_posix()
        is_config = name in FILES_WITH_PATHS
        contents[name] = (
            json.dumps(_without_paths(json.loads(path.read_bytes())), indent=2).encode() if is_config else path
        )
    api = HfApi(token=token)
    with _asking_hub(repository.name):
        if revision and revision != "main":
            api.create_branch(repository.name, branch=revision, exist_ok=True)
        # An earlier model's side files would be read as this one's.
        earlier = api.list_repo_files(repository.name, revision=revision) if repository.existed else []
        stale = [name for name in earlier if name not in contents and any(fnmatch(name, kind) for kind in MODEL_FILES)]
        operations: list[Any] = [
            *(CommitOperationAdd(*item) for item in contents.items()),
            *map(CommitOperationDelete, stale),
        ]
        return api.create_commit(
            repository.name, operations, commit_message=message or "Upload model", revision=revision
        )


def facts_of(run: Path) -> Facts:
    """From a run folder, or from any other folder with a stock checkpoint."""
    if not run.is_dir():
        raise SCLError(f"There is no folder {run}. Give a run folder.")
    checkpoint, folder = Checkpoint(run), RunFolder(run)
    if not any(path.suffix in (".safetensors", ".onnx") and path.name.startswith("model") for path in model_files(run)):
        raise SCLError(f"{run} holds no weights as safetensors. Give a run that has finished.")
    settings = read_config(run / SETTINGS) if (run / SETTINGS).exists() else {}
    metrics = folder.metrics() if (run / METRICS).exists() else {}
    scores = {split: values for split, values in metrics.items() if split in ("validation", "test")}
    labels = list(checkpoint.json("config.json").get("id2label", {}).values())
    pairs = bool(checkpoint.json(SETTINGS_FILE).get("columns", {}).get("pair"))
    return Facts(settings.get("model", ""), labels, settings, scores, pairs)


def push(run: str | Path, repo: str, public: bool = False) -> str:
    """Upload a run folder's model with a card, and give the repository's address."""
    facts = facts_of(Path(run))
    return str(upload(Path(run), open_repository(repo, public), facts).repo_url)
