"""What `--sync` sends of a folder, what it leaves out, and which paths it leads into the copy."""

import os
import random
import subprocess
import time

import pytest
from msgspec.structs import replace

from sublet import JobRejected, SubletError
from sublet.contracts.base import encode
from sublet.contracts.credentials import Credentials
from sublet.contracts.snapshots import BLOB_BYTES, SENT_FOLDER
from sublet.files import manifests, send_cache, send_listing
from sublet.files.send_listing import Listing
from sublet.files.send_packing import Packing
from sublet.jobspec import arrays, copy_paths, job_file, job_options
from sublet_executor.guests.in_copy import variables
from tests.support.needs import need_program
from tests.support.projects import write

KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\n" + "A" * 70 + "\n"


def listed(top, before=None):
    return Listing(str(top), before or send_cache.Remembered({}, set(), {}))


def sent(top):
    listing = listed(top)
    return sorted({*listing.files, *listing.links})


def in_copy(asked, top):
    packing = Packing(listed(top), {})
    list(packing.blobs())
    assert copy_paths.may_name_the_original(asked, asked.sync)
    return copy_paths.in_copy(asked, asked.sync, manifests.decode(packing.manifest())[SENT_FOLDER])


def test_secrets_environments_and_caches_stay_here_and_are_named(tmp_path):
    login = encode(Credentials(urls=("tls://b1:4222",), user="alice", password="hunter2")).decode()
    left_out = {
        **dict.fromkeys((".env", ".env.local", "conf/prod.env", "id_ed25519", ".aws/credentials"), "x"),
        "deploy.pem": KEY,
        "cloud.json": repr(KEY),
        "fleet.json": login,
        "x/state/supervisor.lock": "",
        **dict.fromkeys(
            ("any name/pyvenv.cfg", "mamba/conda-meta/history", ".git/HEAD", "__pycache__/a"), ""
        ),
    }
    kept = {".env.example": "", "id_ed25519.pub": "", "parse.py": 'HEAD = "-----BEGIN RSA PRIVATE KEY-----"'}
    top = write(tmp_path / "p", left_out | kept | {"data/big.bin": "x" * 5000})
    os.mkfifo(top / "pipe")
    assert sent(top) == sorted({*kept, "data/big.bin"})
    assert listed(top).report() == [
        f"{top} has 4 files to send, 4.9 KiB; the largest: data/ (4.9 KiB), parse.py (40 B), .env.example (0 B)",
        "left out (secrets): .aws/, .env, .env.local, cloud.json, deploy.pem, fleet.json and 3 more",
        "left out (virtualenvs): any name/, mamba/",
        "left out (version control and caches): .git/, __pycache__/",
        "left out (sockets, pipes and devices): pipe",
    ]


def test_the_ignore_files_add_up_and_only_an_exact_name_brings_back_a_secret(tmp_path):
    files = dict.fromkeys(("a.log", "b.tmp", "data/x.csv", "data/.env", "a.env", "b.env"), "") | {"k": KEY}
    rules = {".gitignore": "*.log\ndata/\n!b.env", ".subletignore": "!*\n*.tmp\n*.log\n!/a.env\n.*ignore"}
    assert sent(write(tmp_path / "p", files | rules)) == ["a.env", "data/x.csv"]
    write(tmp_path / "p", {".subletignore": "*.tmp\n!k\n.*ignore"})
    assert sent(tmp_path / "p") == ["k"]


def test_gitignore_is_read_as_git_reads_it(tmp_path):
    need_program("git", "git")
    chance, names = random.Random(1), ["a", "b", "a.c", "d e"]
    parts = [*names, "*", "**", "*.c", "?", "[ab]"]

    def rules():
        lines = (
            chance.choice(["", "", "!"])
            + chance.choice(["", "", "/"])
            + "/".join(chance.choices(parts, k=chance.choice([1, 1, 2, 3])))
            + chance.choice(["", "", "/", "  ", "\r"])
            for _ in range(4)
        )
        return "\n".join(lines) + "\n"

    for number in range(60):
        paths = [f"{a}{b}{c}" for a in ("", "a/", "b/") for b in ("", "a/") for c in names[2:]] + [
            "a/b",
            "b/b",
        ]
        ignores = {".gitignore": rules(), "a/.gitignore": rules()}
        write(tmp_path / f"repo/{number}", dict.fromkeys(paths, "") | ignores)
    git = ["git", "-c", "core.excludesFile=/dev/null", "-C", tmp_path / "repo"]
    subprocess.run([*git, "init", "-q"], check=True)
    seen = subprocess.check_output([*git, "ls-files", "-zo", "--exclude-standard"], text=True)
    assert sent(tmp_path / "repo") == sorted(seen.split("\0")[:-1])


@pytest.mark.parametrize("name", ["git/ignore", "elsewhere"])
def test_the_users_global_ignore_file_holds_in_a_repository(tmp_path, monkeypatch, name):
    setting = "" if name == "git/ignore" else f"[core]\nexcludesFile = ~/{name}"
    home = write(tmp_path / "home", {name: "*.token\n", ".gitconfig": setting})
    for variable in ("HOME", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(variable, str(home))
    top = write(tmp_path / "p", {"a.py": "", "sub/hub.token": ""})
    subprocess.run(["git", "init", "-q", top], check=True)
    assert sent(top) == ["a.py"]


def test_a_repositorys_rules_hold_in_its_subfolders_unless_they_ignore_the_whole(tmp_path):
    files = {".git/info/exclude": "mine", ".gitignore": "*.pt\n/loose/\n/sub/top"}
    files |= dict.fromkeys(("sub/a.pt", "sub/mine", "sub/top", "sub/a.py", "loose/a.pt"), "")
    top = write(tmp_path / "p", files)
    assert (sent(top / "sub"), sent(top / "loose")) == (["a.py"], ["a.pt"])


@pytest.mark.parametrize(
    "text", ["\ufeffdata\r\n".encode(), b"# a\rdata\r", b"# caf\xe9\n[z-a]\nx\\\n!\ndata"]
)
def test_an_ignore_file_is_read_as_people_save_it(tmp_path, text):
    top = write(tmp_path / "p", {"data": ""})
    (top / ".gitignore").write_bytes(text)
    assert sent(top) == [".gitignore"]
    (top / ".gitignore").write_text("data", "utf-16")
    with pytest.raises(SubletError, match=r"\.gitignore: .* save the file as UTF-8"):
        sent(top)


def test_links_lead_into_the_copy_and_nothing_outside_is_sent(tmp_path):
    top = write(tmp_path / "p", {"a/f": "", "../outside/f": ""})
    links = {"a/plain": "f", "whole": str(top / "a/f"), "round": "../p/a", "out": "../outside"}
    for name, target in links.items():
        (top / name).symlink_to(target)
    listing = listed(top)
    assert listing.links == {"a/plain": "f", "whole": "a/f", "round": "a", "out": str(tmp_path / "outside")}
    assert ([*listing.files], listing.report()[-1][-5:]) == (["a/f"], ": out")


def test_too_many_files_are_refused_with_where_they_are(tmp_path, monkeypatch):
    monkeypatch.setattr(send_listing, "MAX_FILES", 10)
    with pytest.raises(SubletError, match="over 10 files to send, many of them in data; name"):
        listed(write(tmp_path / "p", {"a.py": ""} | {f"data/x/{n}": "" for n in range(11)}))


def test_only_what_changed_is_read_and_sent(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    odd = os.fsdecode(b"caf\xe9")
    top = write(tmp_path / "p", {"a": "one", "b": "two", "empty": "", odd: "three"})
    (top / "big").write_bytes(bytes(BLOB_BYTES + 1))

    def send(seconds_later=10):
        monkeypatch.setattr(time, "time_ns", lambda: int((time.time() + seconds_later) * 1e9))
        before = send_cache.read(str(top))
        listing = listed(top, before)
        packing = Packing(listing, manifests.decode(before.manifest)[SENT_FOLDER] if before.manifest else {})
        sizes = sorted(len(data) for _, data in packing.blobs())
        send_cache.write(str(top), listing.remembered._replace(manifest=packing.manifest()))
        return sorted(listing.changed), sizes

    everything = (["a", "b", "big", odd, "empty"], [1, 11, BLOB_BYTES])
    assert (send(), send()) == (everything, ([], []))
    was = (top / "a").stat()
    while (top / "a").stat().st_ctime_ns == was.st_ctime_ns:
        (top / "a").write_text("ONE")
    os.utime(top / "a", ns=(was.st_atime_ns, was.st_mtime_ns))
    os.utime(top / "b", (1, 1))
    # A file that has only just changed could change again within the clock's tick, so it is read once more.
    assert (send(-10), send(), send()) == ((["a", "b"], [3]), (["a", "b"], []), ([], []))
    [cache] = (tmp_path / "cache/sublet/sent").iterdir()
    cache.write_bytes(cache.read_bytes()[:-9] + b"something")
    assert send() == everything


def test_a_file_that_was_away_while_it_was_sent_is_sent_the_next_time(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "time_ns", lambda: int((time.time() + 10) * 1e9))
    top = write(tmp_path / "p", {"lib/a": "one"})
    listing = listed(top)
    (top / "lib").rename(tmp_path / "away")
    assert list(Packing(listing, {}).blobs()) == []
    (tmp_path / "away").rename(top / "lib")
    assert listed(top, listing.remembered).changed == {"lib/a"}


def test_a_job_starts_where_its_submitter_stands_or_else_at_the_top(tmp_path, monkeypatch):
    top = write(tmp_path / "p", {"sub/a": "", "job.toml": 'command = ["true"]\nsync = "."'})

    def start(**options):
        asked = job_options.build(["true"], options)
        return asked.sync.within(asked.cwd)

    monkeypatch.chdir(top / "sub")
    assert start(sync="..") == "sub"
    monkeypatch.chdir(tmp_path)
    assert (start(sync="p"), start(sync="p", cwd="p/sub"), start(**job_file.read("p/job.toml")[1])) == (
        "",
        "sub",
        "",
    )
    monkeypatch.setenv("HOME", str(tmp_path))
    for options, why in [
        ({"sync": "p", "cwd": "/usr"}, "outside the folder that --sync sends"),
        ({"sync": "p/job.toml"}, "which is not a folder"),
        ({"sync": "~"}, "your whole home"),
        ({"sync": True}, "must be a folder's name"),
    ]:
        with pytest.raises(JobRejected, match=why):
            start(**options)


def test_absolute_paths_and_editable_installs_lead_into_the_copy(tmp_path):
    top, packages = tmp_path / "p", ".venv/lib/python3.12/site-packages"
    installs = {
        f"{packages}/_mine.pth": f"import os\n{top}/src\n/elsewhere",
        f"{packages}/__editable__.flat-1.0.pth": "import finder",
        f"{packages}/flat-1.0.dist-info/direct_url.json": f'{{"url": "file://{top}/flat"}}',
    }
    write(top, installs | {"sub/t.py": ""})
    words = [
        f"{top}/.venv/bin/python",
        f"{top}/sub/t.py",
        f"--conf={top}/c.yaml",
        f"{top}/sub/out/a",
        f"{top}/data",
    ]
    asked = job_options.build(words, {"sync": top, "cwd": top / "sub", "keep": "out"})
    asked = replace(asked, env={"PYTHONPATH": f"{top}/lib:/opt/lib:relative"})
    command = in_copy(asked, write(top, {"c.yaml": ""})).command
    assert command == (words[0], "./t.py", "--conf=./../c.yaml", "./out/a", words[-1])
    assert copy_paths.imports_of(asked, asked.sync) == ("lib", "src", "flat")


def test_sent_files_that_a_grid_a_line_or_a_link_names_lead_into_the_copy(tmp_path):
    top = write(tmp_path / "p", dict.fromkeys(("a.py", "b.py", "data/a.py"), "") | {".gitignore": "data"})
    (top / "latest.py").symlink_to("b.py")
    (top / "big").symlink_to("data/a.py")
    paths = [f"{top}/{it}" for it in ("a.py", "latest.py", "data/a.py", "big")] + ["a.py", "/a.py"]
    wanted = ("./a.py", "./latest.py", *paths[2:])

    def led(*command, **options):
        return in_copy(job_options.build(command, {"sync": top, **options}), top)

    assert led("sh", "{s}", grid={"s": paths}).grid == {"s": wanted}
    assert tuple(arrays.lines(led("sh", "{}", each_line=paths).packed_lines)) == wanted
    words = f"{top}/{{s}}.py", f"{top}/{{t}}.py"
    assert led("sh", *words, grid={"s": "a,b", "t": "a,data/a"}).command == ("sh", "./{s}.py", words[1])


def test_search_paths_lead_into_the_copy_first(tmp_path):
    top = write(tmp_path / "p", {"bin/tool": ""})
    (top / "bin/tool").chmod(0o755)
    (link := tmp_path / "link").symlink_to(top)
    env = {"PATH": f"{link}/bin:/usr/bin:", "LD_LIBRARY_PATH": f"{top}/build:{top}2:rel"}
    asked = job_options.build(["tool", "tool"], {"sync": link, "env": env})
    assert in_copy(asked, top).command == ("./bin/tool", "tool")
    env = copy_paths.search_paths(asked, asked.sync)
    got = variables(asked.sync, "/copy", env, may_import=True)
    assert got["PATH"] == f"/copy/bin:{top}/bin:{link}/bin:/usr/bin:"
    assert got["LD_LIBRARY_PATH"] == f"/copy/build:{top}/build:{top}2:rel"
    assert variables(asked.sync, "/copy", env, may_import=False).keys() == {
        "SUBLET_SYNC_DIR",
        "SUBLET_SYNC_SOURCE",
    }
