"""What a file's name says about how programs write it. `settling` decides by these."""

import re
from typing import Literal

# log: only ever appended to, so any beginning of it will do.
# light: text, a picture or a live database. One that never rests does not hold back the files beside it.
# draft: it is about to be renamed, and is not worth saving.
# state: anything else, which may be a part of a checkpoint.
Kind = Literal["log", "light", "draft", "state"]

_STEP = r"(?:checkpoint|ckpt|chkpt|step|iter|iteration|epoch)[-_=]?"
_STEP_FOLDER = re.compile(rf"(?is)(.*[-_.])?{_STEP}\d+.*|\d+")
_STEP_NUMBER = re.compile(rf"(?i)({_STEP})\d+(?:-v\d+)?|(?:^|(?<=/))\d+(?=/)")
_LOG = re.compile(
    r"(?is).*\.tfevents\..*|.*\.(log|out|err|wandb)|(.*[-_.])?logs?([-_.].*)?\.txt|metrics\.(csv|jsonl)"
    r"|(.*\.)?std(out|err)(\.txt)?|log"
)
_LINES = (".txt", ".csv", ".tsv", ".jsonl", ".ndjson")
_DATABASES = (".db", ".sqlite", ".sqlite3", "-wal", "-shm", "-journal")
_LIGHT = (
    *(*_LINES, *_DATABASES, ".json", ".yaml", ".yml", ".toml", ".md", ".html", ".lock", ".pid"),
    *(".png", ".jpg", ".jpeg", ".gif", ".svg", ".pdf", ".wav", ".mp4"),
)
_DRAFT = re.compile(
    r"(?is)(\.tmp|\.nfs|tmp[-_]checkpoint).*|.*\.(tmp|temp|part|partial|incomplete)|.*\.orbax-checkpoint-tmp.*"
)
_SHARD = re.compile(r"(?i)-of-|rank|shard|part|\.distcp")


def kind_of(path: str) -> Kind:
    names = path.split("/")
    if any(map(_DRAFT.fullmatch, names)):
        return "draft"
    if _LOG.fullmatch(names[-1]):
        return "log"
    return "light" if names[-1].lower().endswith(_LIGHT) and not step_folder_of(path) else "state"


def step_folder_of(path: str) -> str | None:
    """The highest folder above a path that is named for a step, like `checkpoint-500`."""
    names = path.split("/")[:-1]
    return next(("/".join(names[: n + 1]) for n, it in enumerate(names) if _STEP_FOLDER.fullmatch(it)), None)


def group_of(path: str) -> str:
    """Files are saved a group at a time: a step's folder, or else a folder at the top, or else the files at the top."""
    return step_folder_of(path) or (path.partition("/")[0] if "/" in path else "")


def series_of(path: str) -> str:
    """The path without its step's number, which the same file of every other step shares."""
    return _STEP_NUMBER.sub(lambda found: f"{found[1] or ''}#", path)


def holds_lines(path: str) -> bool:
    return path.lower().endswith(_LINES)


def is_lock(path: str) -> bool:
    return path.endswith((".lock", ".pid"))


def is_shard(path: str) -> bool:
    return bool(_SHARD.search(path.rpartition("/")[2]))


def number_in(path: str) -> str | None:
    """The digits that make a file one of many that stand alone, like `sample_0031.npy`. A shard has none."""
    stem = path.rpartition("/")[2].partition(".")[0]
    return None if is_shard(path) else "-".join(re.findall(r"\d+", stem)) or None
