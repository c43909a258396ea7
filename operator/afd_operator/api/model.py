"""`spec.model`: which checkpoint to serve, and where the pods get it."""

import posixpath
import re
from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from afd_operator.api.names import DNS_LABEL, MODEL_MOUNT, Json
from afd_operator.api.schema import WORD, Problem, Schema
from afd_operator.api.shell_text import is_quoted

_URI = re.compile(r"([A-Za-z][-+.A-Za-z0-9]*)://(.*)", re.DOTALL)
# vLLM reads these by itself, with its model streamer.
_STREAMED_SCHEMES = ("s3", "gs", "az")
_HUB_NAME = r"[\w.-]+(?:/[\w.-]+)?"
_HUB_PAGE = re.compile(
    rf"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co|hf-mirror\.com)/({_HUB_NAME})"
    r"(?:/(?:tree|blob|resolve|commit)/([^/?#]+))?"
)
_MODELSCOPE_PAGE = re.compile(
    rf"(?:modelscope://|(?:https?://)?(?:www\.)?modelscope\.(?:cn|ai)/models/)({_HUB_NAME})"
)


class SecretKey(Schema):
    name: str = Field(min_length=1, max_length=253)
    """A Secret in the resource's namespace."""
    key: str = Field("token", min_length=1, max_length=253)
    """The key that holds the token."""


class Model(Schema):
    name: str = Field(pattern=WORD, max_length=4096)
    """A Hugging Face Hub name, with or without hf://; pvc://CLAIM/FOLDER; a path in the pods, such
    as /models/my-checkpoint; or an s3://, gs:// or az:// address, which vLLM streams."""
    revision: str | None = Field(None, pattern=WORD)
    """A branch, tag or commit on the hub. A commit keeps later pods on the same weights."""
    served_name: str | None = Field(None, pattern=WORD)
    """The name that clients ask for. Unset: `name`."""
    dtype: Literal["auto", "bfloat16", "float16", "float32", "half", "float"] | None = None
    """The type of weights and activations. Unset: vLLM chooses by the checkpoint."""
    max_length: int | None = Field(None, ge=1, le=2**31 - 1)
    """The most tokens in a prompt and its answer. Unset: the model's own limit."""
    quantization: str | None = Field(None, pattern=WORD)
    """vLLM's name for the quantization method. Unset: what the checkpoint declares."""
    trust_remote_code: bool = False
    """Lets vLLM run code that comes with the model."""
    token_secret: SecretKey | None = None
    """The hub token, for a gated or private model."""
    volume: Json | None = None
    """Any volume source, mounted at /models in every pod. It holds the checkpoint if `name` is a
    path, and is otherwise the hub cache. Unset: each pod fetches its own tensors from the hub."""
    prefetch: bool | None = None
    """Has one Job download the model into `volume` before any pod that needs it takes a device.
    Unset: false."""

    @property
    def scheme(self) -> str:
        """Empty for a plain name or a path."""
        found = _URI.fullmatch(self.name)
        return found[1].lower() if found else ""

    @property
    def location(self) -> str:
        """What vLLM is told to load."""
        if self.scheme == "hf":
            return self._after_scheme
        if self.scheme == "pvc":
            return posixpath.normpath(f"{MODEL_MOUNT}/{self._after_scheme.partition('/')[2]}")
        return self.name

    @property
    def mounted_volume(self) -> Json | None:
        """The source of the volume at /models."""
        if self.scheme == "pvc":
            claim = {"claimName": self._after_scheme.partition("/")[0], "readOnly": True}
            return {"persistentVolumeClaim": claim}
        return self.volume

    @property
    def is_path(self) -> bool:
        return self.location.startswith(("/", "."))

    @property
    def is_streamed(self) -> bool:
        return self.scheme in _STREAMED_SCHEMES

    @property
    def _after_scheme(self) -> str:
        return self.name.partition("://")[2].rstrip("/")

    def for_pods(self) -> Json:
        """The fields that hashes cover. Turning `prefetch` on or off must restart no pod."""
        return {key: value for key, value in self.written().items() if key != "prefetch"}

    def problems(self) -> Iterator[Problem]:
        sources = list((self.volume or {}).values())
        if self.volume is not None and (len(sources) != 1 or not isinstance(sources[0], dict)):
            example = "{persistentVolumeClaim: {claimName: models}}"
            yield Problem("volume", f"should be exactly one volume source, such as {example}")
        if self.scheme == "pvc" and self.volume is not None:
            advice = f"remove it, or set name to a path below {MODEL_MOUNT}"
            yield Problem("volume", f"{self.name[:200]} already names a volume; {advice}")
        if advice := self._advice_on_name():
            yield Problem("name", f"{self.name[:200]} cannot be loaded; {advice}")

    def _advice_on_name(self) -> str:
        """Empty if vLLM can load the name."""
        scheme, rest = self.scheme, self._after_scheme
        if page := _HUB_PAGE.match(self.name):
            return _use_hub_name(page[1], page[2])
        if page := _MODELSCOPE_PAGE.match(self.name):
            return f'use {page[1]}, and set VLLM_USE_MODELSCOPE to "true" in engine.env'
        if not scheme and not self.is_path and (advice := _advice_on_shell_text(self.name)):
            return advice
        if scheme in ("", "hf") and (
            pinned := re.fullmatch(rf"({_HUB_NAME})[:@](\S+)", self.location)
        ):
            return _use_hub_name(pinned[1], pinned[2])
        if scheme == "hf":
            return "" if re.fullmatch(_HUB_NAME, rest) and not self.is_path else "use hf://ORG/NAME"
        if scheme == "pvc":
            claim, *folders = rest.split("/")
            is_claim = re.fullmatch(rf"{DNS_LABEL}(\.{DNS_LABEL})*", claim)
            if is_claim and ".." not in folders:
                return ""
            return "use pvc://CLAIM/FOLDER, with a claim's name and a folder inside it"
        if scheme == "oci":
            volume = f"{{image: {{reference: {rest[:200]}}}}}"
            folder = f"the checkpoint's folder below {MODEL_MOUNT}"
            return f"set volume to {volume}, and name to {folder}"
        if scheme == "file":
            return f"use the path alone: {rest[:200]}"
        if scheme and not self.is_streamed:
            return "use a hub name, s3://, gs:// or az://, or copy it to a claim for pvc://CLAIM/FOLDER"
        return ""


def _advice_on_shell_text(name: str) -> str:
    if is_quoted(name):
        return "its quotes are part of the name, so remove them"
    if name.startswith("~"):
        return "only a shell expands ~, so write the whole path"
    if re.match(r"\$[{(]?[A-Z_]", name):
        return "no variable is replaced here, so write its value"
    return "remove the white space at its end" if name != name.rstrip() else ""


def _use_hub_name(name: str, revision: str | None) -> str:
    if name.lower().endswith("-gguf"):  # What follows such a name is a quantization.
        return "GGUF is not supported, so name a repository that has safetensors files"
    advice = f"use the model's name, {name}"
    return f"{advice}, with revision: {revision}" if revision else advice
