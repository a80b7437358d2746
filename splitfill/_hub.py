"""Models on the Hugging Face hub: their files, their commit, and why they cannot be had."""

import logging
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

from splitfill.errors import StartupError
from splitfill.settings import Settings

logger = logging.getLogger(__name__)


def is_folder(model: str) -> bool:
    return Path(model).expanduser().is_dir()


def pinned(settings: Settings) -> Settings:
    """With the commit that the revision means now, so that no process reads a later push."""
    if is_folder(settings.model):
        return settings
    return replace(settings, revision=Snapshot(settings.model, settings.revision).commit)


class Snapshot:
    """One commit of a model. huggingface_hub is imported late: that is slow, and a folder does without."""

    def __init__(self, model: str, revision: str | None) -> None:
        self._model = model
        self.find = cache(self._find)  # a mirror's 404 is not kept on disk
        if not (config := self._download("config.json", revision)):
            raise StartupError(f"Found no config.json for {model!r} on the Hugging Face hub. Check the name.")
        self.commit = config.parent.name  # the cache has a folder for each

    def _find(self, name: str) -> Path | None:
        """None if the hub says that there is no such file, or if there is no hub and the cache has none."""
        from huggingface_hub import try_to_load_from_cache

        if cached := try_to_load_from_cache(self._model, name, revision=self.commit):
            return Path(cached) if isinstance(cached, str) else None  # the cache also remembers a 404
        return None if self.is_offline else self._download(name, self.commit)

    @cached_property
    def is_offline(self) -> bool:
        """A hub that answers with an error is not offline, and its errors say nothing about which files exist."""
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

        try:
            get_hf_file_metadata(hf_hub_url(self._model, "config.json", revision=self.commit))
        except errors.HfHubHTTPError:
            pass
        except errors.OfflineModeIsEnabled:
            return True
        except Exception as error:  # those of its HTTP library
            logger.warning("The hub cannot be reached (%s). Only the cached files of %s count.", error, self._model)
            return True
        return False

    def _download(self, name: str, revision: str | None) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        model = self._model
        try:
            return Path(hf_hub_download(model, name, revision=revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.HFValidationError:
            cause = f"{model!r} is neither a folder nor a model's name on the Hugging Face hub."
        except errors.GatedRepoError:
            cause = f"{model} is gated. Accept its terms on the Hugging Face hub, and set HF_TOKEN."
        except errors.RepositoryNotFoundError:
            cause = (
                f"There is no folder {model!r}, and the Hugging Face hub has no such model. Check the spelling; a "
                "private model needs HF_TOKEN."
            )
        except errors.RevisionNotFoundError:
            cause = f"{model} has no branch, tag or commit {revision!r}. Check --revision."
        except Exception as error:  # also those of its HTTP library
            real = (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error
            if isinstance(real, errors.HfHubHTTPError) and real.response.status_code == 404:
                return None  # a mirror may not say what it is that it lacks
            cause = f"Cannot download {name} of {model} from the Hugging Face hub: {' '.join(str(real).split())}"
        raise StartupError(cause)
