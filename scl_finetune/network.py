"""One quick question to the Hub, because its client retries for minutes when there is no network."""

from typing import Literal

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RemoteEntryNotFoundError

from .errors import SCLError, first_line

PATIENCE_SECONDS = 8


def hub_has(name: str, kind: Literal["model", "dataset"]) -> bool:
    """True if the Hub serves `name`, False if it is out of reach and the cache has it. Anything else is refused."""
    file = "config.json" if kind == "model" else "README.md"
    unknown = f"There is no {kind} {name!r}: it is not a folder here, and the Hub does not serve it"
    try:
        url = hf_hub_url(name, file, repo_type=kind)
    except HFValidationError as error:
        raise SCLError(f"{unknown}. Check the path.") from error
    try:
        if not constants.HF_HUB_OFFLINE:
            get_hf_file_metadata(url, timeout=PATIENCE_SECONDS)
            return True
        cause = "HF_HUB_OFFLINE is set"
    except HfHubHTTPError as error:
        if kind == "dataset" and isinstance(error, RemoteEntryNotFoundError):
            return True
        if error.response.status_code in (401, 403, 404):
            raise SCLError(f"{unknown}. Check the name; for a private or gated one, run `hf auth login`.") from error
        cause = f"it answered {error.response.status_code}"
    except Exception as error:  # the client's transport errors share no base with OSError
        cause = first_line(error)
    if isinstance(try_to_load_from_cache(name, file, repo_type=kind), str):
        return False
    way = "--model FOLDER" if kind == "model" else "--train FILE or --data-dir FOLDER"
    raise SCLError(
        f"Cannot reach the Hub for {name!r} ({cause}), and it is not in the cache. To work offline, "
        f"fetch it with `hf download` on a connected machine and pass {way}."
    )
