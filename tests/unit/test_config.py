import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sublet import SubletError
from sublet.config import load as config_load
from sublet.config import schema
from sublet.contracts import subjects
from sublet.daemon import main
from sublet.units import format_duration, parse_duration, parse_size
from sublet_supervisor import up


def load(tmp_path, content, name="sublet.toml", **layers):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return config_load.load(tmp_path / name, **layers)


def test_everything_is_off_until_switched_on():
    harvest = config_load.load().harvest
    assert (harvest.enabled, harvest.allow_exec, harvest.idle_window, harvest.max_lease_ttl) == (
        False,
        False,
        300,
        1800,
    )


@pytest.mark.parametrize(
    "content",
    [
        '[harvest]\nidle_window = "1m30s"',
        "harvest.idle_window = 90",
        '\ufeff[harvest]\r\nidle_window = "90"\r\n',
        '\ufeff{"harvest": {"idle_window": "1.5m"}}',
    ],
)
def test_a_file_loads_as_people_save_it(tmp_path, content):
    assert load(tmp_path, content).harvest.idle_window == 90


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[harvest]\nidle_windw = 5", "did you mean harvest.idle_window?"),
        ("idle_window = 5", "did you mean harvest.idle_window?"),
        ("[harvest]\nidle_window = 5m", "line 2"),
        ('[harvest]\nidle_window = "soon"', "harvest.idle_window: 'soon' is not a duration"),
        ("[harvest]\nidle_window = true", "is not a duration"),
        ("fair_share.cap = false", "fair_share.cap: false is not a number"),
        ("fair_share.caps = {olga = false}", "fair_share.caps: false is not a number"),
        ("health.idle_temp_max = true", "health.idle_temp_max: true is not a number"),
        ('mail.addresses = {al = "al@example.org", bob = "bob"}', "mail.addresses.bob: write it like"),
        ('health.directory = "kept"', "'kept' is not an absolute path"),
        ('[[policy]]\nname = "cpu"', "sublet policy apply"),
        ("[harvest]\nidle_utilization_pct = 101", "harvest.idle_utilization_pct: Input should be less"),
        ('{"harvest": {"renew": true, "renew": false}}', "'renew' is given twice"),
        (b"\xef\xbb\xbf\n# caf\xe9", "line 2 is not UTF-8; save the file as UTF-8"),
        ("harvest.renew = true".encode("utf-16"), "save the file as UTF-8"),
        ("harvest.renew = true".encode("utf-16-le"), "save the file as UTF-8"),
    ],
)
def test_a_mistake_names_the_file_and_the_cause(tmp_path, content, message):
    with pytest.raises(SubletError, match=f"sublet.toml.*{re.escape(message)}"):
        load(tmp_path, content)


def test_variables_outrank_the_file_and_flags_outrank_both(tmp_path, monkeypatch):
    monkeypatch.setenv("SUBLET_HARVEST_STOP_GRACE", "2s")
    monkeypatch.setenv("SUBLET_HARVEST_IDLE_WINDOW", "2s")
    monkeypatch.setenv("SUBLET_HARVEST_OWNERS", "olga, @ml")
    content = "[harvest]\nstop_grace = 1\nidle_window = 1\nevict_grace = 1"
    harvest = load(tmp_path, content, flags={"harvest.idle_window": "3s"}).harvest
    assert (harvest.evict_grace, harvest.stop_grace, harvest.idle_window, harvest.owners) == (
        1,
        2,
        3,
        ("olga", "@ml"),
    )


def test_a_misspelt_variable_is_an_error(monkeypatch):
    monkeypatch.setenv("SUBLET_HARVEST_IDLEWINDOW", "2s")
    with pytest.raises(SubletError, match="did you mean SUBLET_HARVEST_IDLE_WINDOW"):
        config_load.load()


@pytest.mark.parametrize(("simulate", "flag", "window"), [(None, None, 300), (4, None, 2), (4, "1m", 60)])
def test_only_simulated_gpus_get_the_short_idle_window(simulate, flag, window):
    assert (
        up.settle(None, None, simulate=simulate, observe=False, idle_window=flag).harvest.idle_window
        == window
    )


@given(st.sampled_from(list(schema.keys())), st.text() | st.integers() | st.floats() | st.lists(st.text()))
def test_any_value_loads_or_names_its_key_and_survives_the_trip_to_a_service(key, value):
    try:
        loaded = config_load.load(flags={key: value})
    except SubletError as error:
        message = str(error)
    else:
        assert main._settings(loaded.for_services()).harvest.__dict__ == dict(loaded.harvest)
        return
    assert key in message


def test_the_manual_lists_every_setting_and_no_other():
    manual = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    assert set(re.findall(r"^\| `([a-z0-9_.]+)` \|", manual, re.MULTILINE)) == set(schema.keys())


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90s", 90),
        ("1m30s", 90),
        ("1h 30m", 5400),
        ("250ms", 0.25),
        ("300", 300),
        ("2d", 172800),
        ("1-02:00:30", 93630),
    ],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "-5s", "5x", "1:30", "nan", "1e3", "9" * 400])
def test_what_is_no_duration(text):
    with pytest.raises(ValueError, match="write it like"):
        parse_duration(text)


def test_durations_are_shown_in_two_units():
    shown = [format_duration(seconds) for seconds in (0.0012, 0.25, 2, 2.54, 59.6, 190, 3600, 90061)]
    assert shown == ["1.2ms", "250ms", "2s", "2.5s", "1m", "3m10s", "1h", "1d1h"]


def test_sizes():
    sizes = [parse_size(text) for text in ("16GiB", "16G", "16 gb", "1.5Ki", "7")]
    assert sizes == [16 * 2**30, 16 * 2**30, 16 * 10**9, 1536, 7]


@given(st.text(min_size=1))
def test_any_name_is_one_subject_token_and_comes_back_whole(name):
    assert re.fullmatch(r"[A-Za-z0-9_=-]+", subjects.token(name))
    assert subjects.name_in(subjects.lease_event(name), 2) == name
