"""Reads and checks policy files, in TOML or JSON."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, cast

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from sublet.contracts.base import encode
from sublet.contracts.policies import Kind, Measure, Policy, Tier
from sublet.errors import SubletError
from sublet.formats import documents
from sublet.formats.suggest import did_you_mean
from sublet.units import parse_duration, parse_size

_MAX_BYTES = 2**18


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _refuse_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"{str(value).lower()} is not a number; write one like 2 or 0.5")
    return value


def _refuse_commas(text: str) -> str:
    if "," in text:
        listed = json.dumps([it.strip() for it in text.split(",")], ensure_ascii=False)
        raise ValueError(f"{text!r} would be read as one name; write a list, like {listed}")
    return text


def _account(text: str) -> str:
    if text.startswith("@"):
        raise ValueError(f"{text!r} is nobody's name; a group goes in exempt.groups, with no @")
    return _refuse_commas(text)


def _memory(size: int) -> int:
    if 0 < size < 2**20:
        raise ValueError(f'it is {size} bytes; give it a unit, like "4GiB"')
    return size


def _host_pattern(text: str) -> str:
    if not re.search(r"[\[{]", text):  # inside [] or {}, a comma is part of the pattern
        _refuse_commas(text)
    if re.search(r"^\*|(?<!\\)[\w-]\*", text):
        raise ValueError(f"{text!r} is read as a regular expression; write .* where you mean any text")
    try:
        re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{text!r} is not a regular expression ({error}); write it like login.*") from None
    return text


def _program(text: str) -> str:
    if not text.startswith("/"):
        raise ValueError(
            f"{text!r} is not a path, and any program can take a name; write it like /usr/bin/rsync"
        )
    return text


def _name(text: str) -> str:
    if not re.fullmatch(r"[^\x00-\x1f\x7f-\x9f/]{1,64}", text):
        raise ValueError(f"{text!r} cannot be a name; use 1 to 64 characters on one line, with no /")
    return text


_Word = Annotated[str, Field(min_length=1, max_length=400)]
_Accounts = Annotated[tuple[Annotated[_Word, AfterValidator(_account)], ...], BeforeValidator(_as_list)]
_Hosts = Annotated[tuple[Annotated[_Word, AfterValidator(_host_pattern)], ...], BeforeValidator(_as_list)]
_Memory = Annotated[int, BeforeValidator(parse_size), AfterValidator(_memory)]
_Seconds = Annotated[float, BeforeValidator(parse_duration)]
_Number = Annotated[float, BeforeValidator(_refuse_bool), Field(ge=0, le=1e9)]


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, populate_by_name=True, str_strip_whitespace=True)

    @model_validator(mode="before")
    @classmethod
    def _only_known_keys(cls, data: object) -> object:
        if not isinstance(data, dict):
            raise ValueError(f"{data!r} is not a table; write it like {{ key = value }}")
        known = [field.alias or name for name, field in cls.model_fields.items()]
        if unknown := data.keys() - {*known, *cls.model_fields}:
            key = min(unknown)
            advice = did_you_mean(key, known, f"the keys here are {', '.join(known)}")
            raise ValueError(f"unknown key {key!r}; {advice}")
        for name, field in cls.model_fields.items():
            if name in data and field.alias in data:
                raise ValueError(f"{field.alias} and {name} are the same thing; leave one of them out")
        return data


class _Above(_Table):
    cpu_cores: _Number | None = None
    memory_bytes: _Memory | None = Field(default=None, alias="memory")
    gpus: _Number | None = None
    idle_gpus: _Number | None = None
    gpu_memory_bytes: _Memory | None = Field(default=None, alias="gpu_memory")
    gpu_hours: _Number | None = None


class _Tier(_Table):
    cpu_cores: Annotated[_Number, Field(ge=0.01)] | None = None
    memory_bytes: Annotated[_Memory, Field(gt=0)] | None = Field(default=None, alias="memory")
    max_gpus: Annotated[int, BeforeValidator(_refuse_bool), Field(ge=0, le=10**6)] | None = None
    share: Annotated[_Number, Field(ge=1e-6, le=1)] | None = None

    @model_validator(mode="after")
    def _limits_something(self) -> Self:
        if not self.model_dump(exclude_none=True):
            raise ValueError("it limits nothing; give cpu_cores or memory, or else max_gpus or share")
        return self

    @property
    def kinds(self) -> set[Kind]:
        keys = self.model_dump(exclude_none=True)
        return {"guest" if key in ("max_gpus", "share") else "login" for key in keys}


class _Penalty(_Table):
    duration: _Seconds = Field(default=1800, ge=1)
    scale: Annotated[_Number, Field(le=1000)] = 1
    tiers: tuple[_Tier, ...] = ()


class _Exempt(_Table):
    users: _Accounts = ()
    groups: _Accounts = ()
    programs: Annotated[
        tuple[Annotated[_Word, AfterValidator(_program)], ...], BeforeValidator(_as_list)
    ] = ()


class _Policy(_Table):
    name: Annotated[str, AfterValidator(_name)]
    kind: Literal["login", "guest"] | None = None
    hosts: _Hosts = (".*",)
    users: _Accounts = ()
    above: _Above | None = None
    query: str | None = Field(default=None, min_length=1, max_length=8000)
    base: _Tier | None = None
    watcher: bool = False
    window: _Seconds = Field(default=600, ge=1)
    lookback: _Seconds = 3 * 3600
    grace: _Seconds = 300
    penalty: _Penalty = _Penalty()
    exempt: _Exempt = _Exempt()
    advice: str = Field(default="", max_length=2000)

    @property
    def thresholds(self) -> dict[Measure, float]:
        return cast(dict[Measure, float], self.above.model_dump(exclude_none=True) if self.above else {})

    @property
    def kinds(self) -> set[Kind]:
        """The kinds that the policy's parts imply. A valid policy has exactly one."""
        tiers = [self.base] if self.base else self.penalty.tiers
        implied = {kind for tier in tiers for kind in tier.kinds} | ({self.kind} if self.kind else set())
        return implied or {"guest" if self.thresholds.keys() & {"idle_gpus", "gpu_hours"} else "login"}

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        given, budget = self.model_fields_set, "gpu_hours" in self.thresholds
        unused = sorted(given & {"watcher", "window", "lookback", "grace", "penalty"})
        faults = {
            "give one of above, query and base, like above = { cpu_cores = 2 }": (
                sum(map(bool, (self.thresholds, self.query, self.base))) != 1
            ),
            f"a base policy always holds; leave out {', '.join(unused)}": self.base and unused,
            "it has no penalty; give penalty.tiers, or watcher = true to limit nothing": not (
                self.base or self.watcher or self.penalty.tiers
            ),
            "cpu_cores and memory limit logins, and max_gpus and share limit guests; make a policy for each": (
                len(self.kinds) > 1
            ),
            'gpu_hours needs the period of the budget, like window = "7d"': budget and "window" not in given,
            "gpu_hours is summed over hosts; give it a policy of its own": budget
            and len(self.thresholds) > 1,
            "a budget of gpu_hours is for guests; give max_gpus or share": budget and self.kinds == {"login"},
            "guests are in no groups; use exempt.users": self.exempt.groups and self.kinds == {"guest"},
            "exempt.programs counts only against above.cpu_cores and above.memory; leave it out": (
                self.exempt.programs and not self.thresholds.keys() & {"cpu_cores", "memory_bytes"}
            ),
            "hosts is empty; leave it out to cover every host": not self.hosts,
            "users is empty; leave it out to cover everybody": "users" in given and not self.users,
            "limits on guests hold in the whole fleet; leave out hosts": (
                self.base and self.kinds == {"guest"} and "hosts" in given
            ),
        }
        for message, found in faults.items():
            if found:
                raise ValueError(message)
        return self

    def to_policy(self) -> Policy:
        return Policy(
            name=self.name,
            kind=min(self.kinds),
            hosts=self.hosts,
            users=self.users,
            above=self.thresholds,
            query=self.query,
            base=Tier(**self.base.model_dump()) if self.base else None,
            watcher=self.watcher,
            window_seconds=self.window,
            lookback_seconds=self.lookback,
            grace_seconds=self.grace,
            duration_seconds=self.penalty.duration,
            scale=self.penalty.scale,
            tiers=tuple(Tier(**it.model_dump()) for it in self.penalty.tiers),
            exempt_users=self.exempt.users,
            exempt_groups=self.exempt.groups,
            exempt_programs=self.exempt.programs,
            advice=self.advice,
        )


def parse(document: dict[str, Any], origin: str) -> tuple[Policy, ...]:
    tables = document.get("policy")
    if unknown := document.keys() - {"policy"}:
        raise SubletError(
            f"{origin}: unknown key {min(unknown)!r}; begin each policy with the line [[policy]]"
        )
    if not isinstance(tables, list):
        raise SubletError(
            f"{origin} has no list of policies; begin each with the line [[policy]], or for none write policy = []"
        )
    policies: dict[str, Policy] = {}
    problems = []
    for number, table in enumerate(tables, 1):
        name = table.get("name") if isinstance(table, dict) else None
        where = f"{origin}: policy {name!r}" if isinstance(name, str) else f"{origin}: policy {number}"
        try:
            policy = _Policy.model_validate(table).to_policy()
        except ValidationError as invalid:
            problems += [f"{where}: {_describe_error(dict(error))}" for error in invalid.errors()]
            continue
        if policies.setdefault(policy.name, policy) is not policy:
            problems.append(f"{where}: the name is used twice; give each policy its own")
    if problems:
        raise SubletError("\n".join(it[:500] for it in problems[:20]))
    if len(encode(policies)) > _MAX_BYTES:
        raise SubletError(
            f"{origin}: the policies are over 256 KiB; exempt groups in place of long lists of users"
        )
    return tuple(policies.values())


def _describe_error(error: dict[str, Any]) -> str:
    key = ".".join(str(part + 1) if isinstance(part, int) else part for part in error["loc"])
    given = error["input"]
    plain = {"missing": "it is missing; add it", "tuple_type": f"it must be a list in [ ], not {given!r}"}
    cause = error.get("ctx", {}).get("error") or plain.get(error["type"], f"{error['msg']}, not {given!r}")
    return f"{key}: {cause}" if key else str(cause)


def read(path: Path) -> tuple[Policy, ...]:
    return parse(documents.read(path, "policy file", '{"policy": []}'), str(path))
