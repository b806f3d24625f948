"""Uploads an export to the Hugging Face hub, or to the server that HF_ENDPOINT names."""

import os
import shlex
from pathlib import Path

import httpx2
from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from rlme.core import RlmeError, UserError, first_line


class Repository:
    """Making one creates it on the hub, so that a wrong name or token is refused before the model loads."""

    def __init__(self, name: str, *, public: bool) -> None:
        try:
            validate_repo_id(name)
        except HFValidationError:
            raise UserError(
                f"--push-to-hub cannot be {name!r}. Give OWNER/NAME, in letters, digits and `-_.`."
            ) from None
        if not get_token():
            raise UserError("--push-to-hub needs a token that may write. Run `hf auth login`, or set HF_TOKEN.")

        self._api = HfApi(endpoint=os.environ.get("HF_ENDPOINT"))
        try:
            self.url = self._api.create_repo(name, private=not public, exist_ok=True)
        except (OSError, httpx2.HTTPError) as error:
            raise UserError(
                f"Cannot make {name} on the hub ({first_line(error)}). Check the connection, and that your token "
                "may write there."
            ) from None
        self.name = self.url.repo_id

    def upload(self, folder: Path) -> None:
        try:
            self._api.upload_folder(repo_id=self.name, folder_path=folder, commit_message="Upload an export of rlme")
        except (OSError, RuntimeError, ValueError, httpx2.HTTPError) as error:
            raise RlmeError(
                f"The upload failed ({first_line(error)}), but the export is whole. To try again: "
                f"hf upload {self.name} {shlex.quote(str(folder))}"
            ) from None
