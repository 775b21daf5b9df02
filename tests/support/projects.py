"""Folders of files for `--sync` to send."""


def write(top, files):
    for name, text in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(text)
    return top


def read(top):
    return {str(it.relative_to(top)): it.read_text() for it in top.rglob("*") if it.is_file()}
