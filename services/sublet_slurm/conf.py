"""Works out from Slurm's files how it numbers a node's GPUs. A prolog must not call Slurm's commands.

SLURM_JOB_GPUS holds positions in slurmd's list of the node's GPUs. That list has the files of gres.conf as
they are written, grouped by type as the node's `Gres=` in slurm.conf is. AutoDetect sorts it by device
file, and `AutoDetect=nvml` then by NVML's index.
"""

import os
import re

# The second is where slurmd keeps the files when it gets them from the controller.
_USUAL_FILES = ("/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf")
_MAX_INCLUDE_DEPTH = 10

Line = dict[str, str]


def numbering(node: str) -> dict[str, object]:
    """The fields of a `SlurmGpus` message. Raises `OSError` or `ValueError` if they cannot be known."""
    main = os.environ.get("SLURM_CONF") or next(filter(os.path.exists, _USUAL_FILES), _USUAL_FILES[0])
    settings, gres = _read(main), _read(os.path.join(os.path.dirname(main), "gres.conf"))
    lines = [line for line in gres if "nodename" not in line or node in expand(line["nodename"])]
    # The node's own AutoDetect outranks the cluster's.
    detects = sorted((line for line in lines if "autodetect" in line), key=lambda line: "nodename" in line)
    detect = _last(detects, "autodetect") or "off"
    counts = _counts(settings, node)
    files = _gpu_files(lines, counts)
    if detect == "off" and not files:
        raise ValueError(f"gres.conf names no GPU's File for {node}")
    for shared in ("shard", "mps"):  # a job with a share of a GPU gets an index into that list instead
        if [minor for _, minor in _files(lines, shared)] not in ([], files):
            raise ValueError(f"gres.conf lists other files for {shared} than for gpu")
    return {
        "files": files if detect == "off" else sorted(files),
        "count": sum(count for _, count in counts) or None,
        "orders": {"off": ["files"], "nvml": ["nvml"]}.get(detect, ["files", "nvml"]),
        "confined": "cgroup" in _last(settings, "taskplugin") and _constrains_devices(main),
    }


def expand(hostlist: str) -> list[str]:
    """The names in `a[01-03,7],b`."""
    names = []
    for part in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", hostlist):
        found = re.fullmatch(r"(.*?)\[(.*?)\](.*)", part)
        if not found:
            names.append(part)
            continue
        tails = expand(found[3]) or [""]
        for span in found[2].split(","):
            first, _, last = span.partition("-")
            numbers = range(int(first), int(last or first) + 1)
            names += [f"{found[1]}{number:0{len(first)}}{tail}" for number in numbers for tail in tails]
    return names


def _counts(settings: list[Line], node: str) -> list[tuple[str, int]]:
    """Each type of GPU that slurm.conf gives the node, and how many. The type may be empty."""
    gres = ""
    for line in settings:
        if line.get("nodename", "").upper() == "DEFAULT":
            gres = line.get("gres", gres)
        elif node in expand(line.get("nodename", "")):
            specs = line.get("gres", gres).lower().replace(":no_consume", "").split(",")
            found = (re.fullmatch(r"gpu(?::([^:]+))??(?::([0-9]+))?", spec) for spec in specs)
            return [(it[1] or "", int(it[2] or 1)) for it in found if it]
    return []


def _gpu_files(lines: list[Line], counts: list[tuple[str, int]]) -> list[int]:
    files = _files(lines, "gpu")
    if not counts and len({kind for kind, _ in files}) > 1:
        raise ValueError("slurm.conf has no Gres= for the node, to give the order of its types")
    listed: list[int] = []
    for wanted, count in counts or [("", len(files))]:
        listed += [minor for kind, minor in files if wanted in ("", kind) and minor not in listed][:count]
    return listed


def _files(lines: list[Line], resource: str) -> list[tuple[str, int]]:
    """The type of each /dev/nvidiaN, and its N."""
    found = []
    for line in (line for line in lines if line.get("name", "").lower() == resource):
        if "multiplefiles" in line:
            raise ValueError("gres.conf has MultipleFiles")
        for path in expand(line.get("file") or line.get("files", "")):
            if not (name := re.fullmatch(r"nvidia([0-9]+)", os.path.basename(path))):
                raise ValueError(f"gres.conf names {path}, which is no /dev/nvidiaN")
            found.append((line.get("type", "").lower(), int(name[1])))
    return found


def _constrains_devices(main: str) -> bool:
    """Whether cgroup.conf hides other GPUs from a job. In doubt the answer is no, which claims more GPUs."""
    try:
        cgroups = _read(os.path.join(os.path.dirname(main), "cgroup.conf"))
    except OSError:
        return False
    return _last(cgroups, "constraindevices") in ("yes", "true", "up", "1")


def _last(lines: list[Line], key: str) -> str:
    return next((line[key].lower() for line in reversed(lines) if key in line), "")


def _read(path: str, depth: int = 0) -> list[Line]:
    """Each line's `Key=value` pairs, with the keys in lower case."""
    if depth > _MAX_INCLUDE_DEPTH:
        raise ValueError(f"{path} includes itself")
    with open(path, encoding="utf-8", errors="replace") as file:
        text = re.sub(r"\\[ \t]*\n", "", re.sub(r"#.*", "", file.read()))
    lines = []
    for line in text.splitlines():
        if included := re.fullmatch(r"\s*include\s+(\S+)\s*", line, re.IGNORECASE):
            lines += _read(os.path.join(os.path.dirname(path), included[1]), depth + 1)
        elif pairs := re.findall(r'(\w+)\s*=\s*("[^"]*"|\S+)', line):
            lines.append({key.lower(): value.strip('"') for key, value in pairs})
    return lines
