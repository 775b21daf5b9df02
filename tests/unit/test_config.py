import re
from operator import attrgetter
from pathlib import Path
from typing import Annotated

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sublet import SubletError
from sublet.config import load as config_load
from sublet.config import schema
from sublet.contracts import subjects
from sublet.daemon.main import StartupMessage
from sublet.units import format_duration, parse_duration, parse_size
from sublet_supervisor import up


def load(tmp_path, content, name="sublet.toml", **layers):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return config_load.load(tmp_path / name, **layers)


def as_a_service_gets_it(config):
    sent = StartupMessage(config=config, credentials=None, supervisor_id="test")
    return msgspec.json.decode(msgspec.json.encode(sent), type=StartupMessage).config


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
        ("[harvst]\nidle_window = 5", "did you mean harvest.idle_window?"),
        ('health.runs = "1.5e1"', "health.runs: Input should be a valid integer, not '1.5e1'"),
        ("health.runs = 2.5", "health.runs: Input should be a valid integer, not 2.5"),
        ("health.idle_temp_max = nan", "health.idle_temp_max: Input should be greater than 0, not nan"),
        ('harvest.renew = "maybe"', "harvest.renew: Input should be a valid boolean, not 'maybe'"),
        ('harvest.pin = "name"', "harvest.pin: Input should be 'uuid' or 'index', not 'name'"),
        ("harvest.owners = [1]", "harvest.owners: Input should be a valid string, not 1"),
        ("[harvest]\nidle_window = 5m", "line 2"),
        ('[harvest]\nidle_window = "soon"', "harvest.idle_window: 'soon' is not a duration"),
        ("[harvest]\nidle_window = true", "is not a duration"),
        ("fair_share.cap = false", "fair_share.cap: false is not a number"),
        ("fair_share.caps = {olga = false}", "fair_share.caps.olga: false is not a number"),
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


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("harvest.enabled", "Yes", True),
        ("harvest.renew", "off", False),
        ("health.pulse", "0", False),
        ("health.runs", " 3.0 ", 3),
        ("health.p2p_min_gbs", "1e1", 10),
        ("guests.mem_per_gpu", "2G", 2**31),
        ("fair_share.weights", "al = 2, bo=0.5", {"al": 2, "bo": 0.5}),
        ("log_level", "WARNING", "warning"),
        ("node.listen", "Off", "off"),
    ],
)
def test_spellings_in_variables(monkeypatch, key, text, value):
    monkeypatch.setenv(schema.variable(key), text)
    assert attrgetter(key)(config_load.load()) == value


def test_every_mistake_is_reported_with_its_own_origin(tmp_path, monkeypatch):
    monkeypatch.setenv("IDLE_TEMP_MAX", "hot")
    with pytest.raises(SubletError) as refusal:
        load(tmp_path, "warden.min_uid = -1", flags={"node.simulate": 65})
    assert str(refusal.value).splitlines() == [
        f"{tmp_path}/sublet.toml: warden.min_uid: Input should be greater than or equal to 0, not -1",
        "IDLE_TEMP_MAX: health.idle_temp_max: Input should be a valid number, not 'hot'",
        "the command line: node.simulate: Input should be less than or equal to 64, not 65",
    ]


def test_a_service_gets_the_token_and_needs_no_file(tmp_path):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfs3cret\r\n")
    sent = load(tmp_path, 'auth_token_file = "token"\nharvest.allow_exec = true').for_services()
    (tmp_path / "token").unlink()
    assert (as_a_service_gets_it(sent).token(), as_a_service_gets_it(sent).pulses) == ("s3cret", True)


def test_a_service_can_be_moved_to_another_port():
    startup = StartupMessage(
        config=config_load.load(flags={"node.listen": "[::1]:1"}), credentials=None, supervisor_id="test"
    )
    moved = startup.with_port("api", 2).with_port("gateway", 3).with_port("sensor", 4).config
    assert (moved.node.listen, moved.gateway.listen, moved.ports.sensor) == ("[::1]:2", "127.0.0.1:3", 4)


class Window(schema.Section, frozen=True):
    day: str
    length: Annotated[schema.Seconds, msgspec.Meta(ge=1)] = 60


class Night(schema.Section, frozen=True):
    grace: schema.Seconds = 0
    gpus: int = 0
    windows: tuple[Window, ...] = ()


class Shifts(schema.Section, frozen=True):
    night: Night = Night()
    by_user: dict[str, Night] = {}


class Nested(schema.Config, frozen=True):
    shifts: Shifts = msgspec.field(default_factory=Shifts)


def test_sections_nest_to_any_depth_and_inside_lists_and_tables(tmp_path, monkeypatch):
    monkeypatch.setattr(config_load, "Config", Nested)
    monkeypatch.setenv("SUBLET_SHIFTS_NIGHT_GPUS", "2")
    content = """
        shifts.night = {grace = "1m", gpus = 1}
        [[shifts.by_user.olga.windows]]
        day = "Sunday"
        length = "2h"
    """
    loaded = load(tmp_path, content)
    assert loaded.shifts == Shifts(Night(60, 2), {"olga": Night(windows=(Window("Sunday", 7200),))})
    assert msgspec.json.decode(msgspec.json.encode(loaded), type=Nested) == loaded
    for right, wrong, message in [
        ("grace", "grase", "did you mean shifts.night.grace?"),
        ('"2h"', "0", "shifts.by_user.olga.windows.length: Input should be greater than or equal to 1"),
        ("length", "lenth", "shifts.by_user.olga.windows: unknown key 'lenth'; did you mean length?"),
        ('day = "Sunday"', "", "shifts.by_user.olga.windows: day is missing"),
    ]:
        with pytest.raises(SubletError, match=f"sublet.toml.*{re.escape(message)}"):
            load(tmp_path, content.replace(right, wrong))


def test_a_trainpulse_file_is_translated_and_the_differences_are_told(tmp_path, monkeypatch):
    monkeypatch.delenv("SUBLET_NODE_LISTEN", raising=False)
    said = []
    content = '{"addr": ":9", "rules": {"a": 1}, "auth_token": null, "harvest": {"enabled": true, "pin": ""}}'
    config = load(tmp_path, content, say=said.append)
    assert (config.node.listen, config.harvest.enabled, config.harvest.renew) == (":9", True, False)
    assert said[0].endswith("these TrainPulse settings are ignored: rules")


def test_a_misspelt_variable_is_an_error(monkeypatch):
    monkeypatch.setenv("SUBLET_HARVEST_IDLEWINDOW", "2s")
    with pytest.raises(SubletError, match="did you mean SUBLET_HARVEST_IDLE_WINDOW"):
        config_load.load()


@pytest.mark.parametrize(("simulate", "flag", "window"), [(None, None, 300), (4, None, 2), (4, "1m", 60)])
def test_only_simulated_gpus_get_the_short_idle_window(simulate, flag, window):
    assert (
        up.load_config(None, None, simulate=simulate, observe=False, idle_window=flag).harvest.idle_window
        == window
    )


@given(st.sampled_from(list(schema.keys())), st.text() | st.integers() | st.floats() | st.lists(st.text()))
def test_any_value_loads_or_names_its_key_and_survives_the_trip_to_a_service(key, value):
    try:
        loaded = config_load.load(flags={key: value})
    except SubletError as error:
        message = str(error)
    else:
        assert as_a_service_gets_it(loaded) == loaded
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


@pytest.mark.parametrize("text", ["", "-5s", "5x", "nan", "1e3", "9" * 400])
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
