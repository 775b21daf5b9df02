"""Whatever arrives, a parser gives a value or its own error."""

import json
from contextlib import suppress

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sublet import SubletError
from sublet.auth import credentials
from sublet.config import load, schema
from sublet.contracts.base import DECODE_ERRORS
from sublet.formats.suggest import did_you_mean
from sublet.units import parse_duration, parse_size
from sublet_node_api.training_samples import gpus_named, parse
from tools.schemas import MESSAGES

SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)


def json_with(names):
    keys = st.sampled_from(sorted(names))
    return st.recursive(
        SCALARS | keys,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=5),
        max_leaves=10,
    )


@given(st.text() | st.text("0123456789.:-smhdKMGiB ") | st.floats() | st.integers())
def test_durations_and_sizes(text):
    for parser in (parse_duration, parse_size):
        with suppress(ValueError):
            assert 0 <= parser(text) <= 2**60


@given(st.text() | st.text("nats:/@[],.09x"))
def test_urls(text):
    with suppress(SubletError):
        assert all("@" not in url for url in credentials.from_url(text).urls)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("gpsu", "did you mean gpus?"),
        ("GPUS", "did you mean gpus?"),
        ("ttl", "did you mean ttl_seconds?"),
        ("health.name", "did you mean node.name?"),
        ("zebra", "see the manual"),
    ],
)
def test_advice_for_a_misspelt_name(name, advice):
    assert did_you_mean(name, ["gpus", "ttl_seconds", "node.name", "health.mode"], "see the manual") == advice


WORDS = {word for key in schema.keys() for word in (key, *key.split("."))} | {"addr", "mode"}  # noqa: SIM118


@given(st.binary() | st.text().map(str.encode) | json_with(WORDS).map(lambda it: json.dumps(it).encode()))
def test_config_files(tmp_path, content):
    (tmp_path / "config").write_bytes(content)
    try:
        assert isinstance(load.load(tmp_path / "config"), schema.Config)
    except SubletError as error:
        assert str(tmp_path) in str(error)  # noqa: PT017


@pytest.mark.parametrize("name", MESSAGES)
@settings(max_examples=30)
@given(data=st.data())
def test_messages(name, data):
    definitions = [it for it in msgspec.json.schema(MESSAGES[name])["$defs"].values() if "properties" in it]
    fields = {field: schema for it in definitions for field, schema in it["properties"].items()}
    tags = {tag for it in definitions for tag in it["properties"].get("type", {}).get("enum", ())}
    body = data.draw(st.binary() | json_with(fields.keys() | tags).map(lambda it: json.dumps(it).encode()))
    with suppress(*DECODE_ERRORS):
        message = msgspec.json.decode(body, type=MESSAGES[name])
        assert msgspec.json.decode(msgspec.json.encode(message), type=MESSAGES[name]) == message


@given(st.binary() | json_with({"ranks", "node", "gpu_index", "n1"}).map(lambda it: json.dumps(it).encode()))
def test_training_samples(body):
    assert all(type(index) is int for index in gpus_named(parse(body), {"n1"}))


@pytest.mark.parametrize(
    ("ranks", "gpus"),
    [
        ([{"gpu_index": 3, "node": "n1"}, {"gpu_index": 1}, {"gpu_index": 5, "node": "n2"}], (1, 3)),
        ([{"gpu_index": 3}, {"rank": 0}], ()),
        ([{"gpu_index": 1.0}], ()),
        ([{"gpu_index": 1, "node": "n2"}], ()),
        ("all", ()),
    ],
)
def test_in_doubt_a_sample_names_no_gpu_and_so_means_all(ranks, gpus):
    assert gpus_named({"ranks": ranks}, {"n1"}) == gpus
