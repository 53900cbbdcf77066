"""Reads a model's name on the hub, as people paste it. A URL only gives the name, and is never itself fetched."""

import os
import re
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from tilewright.llm.loading.gguf.parts import is_gguf_name
from tilewright.llm.loading.safetensors import CONFIG_FILE, INDEX_FILE, SINGLE_FILE

_WORD = r"\w[\w.-]*"
_NAME = re.compile(rf"(?P<repository>{_WORD}(/{_WORD})?)(:(?P<tag>{_WORD})|/(?P<path>.+))?")
_HUB = re.compile(r"(https?://)?(www\.)?(huggingface|hf)\.co/", re.IGNORECASE)
_PAGE = re.compile(r"(tree|blob|resolve|raw|commit)/(?P<revision>refs/(pr|convert)/[^/]+|[^/]+)(/(?P<path>.+))?")
# It becomes a path in the cache, so no part of it may start with a dot.
_REVISION = re.compile(r"\w[\w.+@=-]*(/\w[\w.+@=-]*)*")
_OTHER_KINDS = ("datasets", "spaces", "collections", "papers", "docs", "blog")


class HubName(NamedTuple):
    """At most one of `file`, `folder` and `tag` picks among the GGUF models. A revision of None is the main branch."""

    repository: str
    revision: str | None = None
    file: str | None = None
    folder: str | None = None
    tag: str | None = None

    def __str__(self) -> str:
        return self.repository + f" at {self.revision}" * bool(self.revision)


def read_hub_name(source: str, revision: str | None) -> HubName | None:
    """None if `source` has no such form."""
    rest = _after_hub(source)
    if rest is None and (other := re.match(r"\w+://([^/]*@)?(?P<host>[^/]*)", source)):
        raise ValueError(
            f"{other['host']} is not the hub, and nothing is fetched from it; download the model, and give its path"
        )
    name = _from_name(source) if rest is None else _from_url(source, rest)
    if name is None:
        return None
    if revision is not None and name.revision not in (None, revision):
        raise ValueError(f"the URL names the revision {name.revision!r}, and revision is {revision!r}; leave one out")
    revision = name.revision if revision is None else revision
    if revision is not None and not _REVISION.fullmatch(revision):
        raise ValueError(f"the revision {revision!r} is not the name of a branch, a tag or a commit")
    return name._replace(revision=None if revision == "main" else revision)


def _after_hub(source: str) -> str | None:
    """The rest of a URL on the hub, or on the mirror that the user has set."""
    if found := _HUB.match(source):
        return source[found.end() :]
    mirror = os.environ.get("HF_ENDPOINT", "").rstrip("/")
    return source[len(mirror) + 1 :] if mirror and source.startswith(f"{mirror}/") else None


def _from_name(text: str) -> HubName | None:
    if not (found := _NAME.fullmatch(text)):
        return None
    repository, tag, path = found.group("repository", "tag", "path")
    if path:
        return HubName(repository, file=path) if "/" in repository and is_gguf_name(path) else None
    if tag and is_gguf_name(tag):
        return HubName(repository, file=tag)
    # Ollama's name for no tag.
    return None if is_gguf_name(repository) else HubName(repository, tag=None if tag == "latest" else tag)


def _from_url(url: str, rest: str) -> HubName:
    parts = urlsplit("//hub/" + rest)
    path = parts.path.strip("/")
    owner, repository, page = (*path.split("/", 2), "", "")[:3]
    found = _PAGE.fullmatch(page)
    name = _from_name(f"{owner}/{repository}" if found else unquote(path))
    if name is None or owner in _OTHER_KINDS:
        raise ValueError(f"{url} is not the page of a model, such as https://huggingface.co/owner/repo")
    shown = parse_qs(parts.query).get("show_file_info", [""])[0]
    name = name._replace(revision=found and unquote(found["revision"]))
    if is_gguf_name(shown):
        return HubName(name.repository, name.revision, file=shown)
    inner = unquote(found["path"] or "") if found else ""
    if not found or inner in ("", CONFIG_FILE, SINGLE_FILE, INDEX_FILE):
        return name
    if found[1] == "tree":
        return name._replace(folder=inner)
    if not is_gguf_name(inner):
        raise ValueError(f"{inner} is not a GGUF file; for the model in that repository, give {name.repository}")
    return name._replace(file=inner)
