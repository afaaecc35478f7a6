"""Makes a seeded series of calls on the files of each folder that it is given, and prints what each call gave."""

import glob
import json
import os
import random
import shutil
import sys
import tempfile
from pathlib import Path

NAMES = ("a", "b", "dir", "sub", "link")


def patch(path, _, text):
    with open(path, "r+") as file:
        file.write(text[:2])
        return file.read(), file.name


def append(path, _, text):
    with open(path, "a") as file:
        file.write(text)


def save_atomically(path, _, text):
    with tempfile.NamedTemporaryFile("w", dir=Path(path).parent, delete=False) as file:
        file.write(text)
    try:
        os.replace(file.name, path)
    except OSError:
        os.unlink(file.name)
        raise


def through_descriptor(path, other, text):
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with open(os.open(Path(other).name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, dir_fd=folder), "w") as file:
            file.write(text)
        return sorted(os.listdir(folder))
    finally:
        os.close(folder)


def from_inside(path, other, text):
    before = Path.cwd()
    os.chdir(path)
    try:
        Path(Path(other).name).write_text(text)
        return str(Path.cwd().relative_to(before)), sorted(os.listdir())
    finally:
        os.chdir(before)


def copy_folder(path, other, _):
    if not Path(os.path.realpath(other)).is_relative_to(os.path.realpath(path)):
        shutil.copytree(path, other, symlinks=True)


def everything():
    found = {}
    for parent, folders, names in os.walk("."):
        for path in (Path(parent, name) for name in (*folders, *names)):
            found[str(path)] = f"-> {path.readlink()}" if path.is_symlink() else path.is_dir() or path.read_text()
    return found


CALLS = {
    "write": lambda path, _, text: Path(path).write_text(text),
    "create": lambda path, *_: Path(path).touch(exist_ok=False),
    "touch": lambda path, *_: Path(path).touch(),
    "read": lambda path, *_: Path(path).read_text(),
    "truncate": lambda path, *_: os.truncate(path, 3),
    "look": lambda path, *_: [test(path) for test in (os.path.exists, os.path.lexists, os.path.isdir, os.path.islink)],
    "resolve": lambda path, *_: os.path.relpath(os.path.realpath(path)),
    "list": lambda path, *_: sorted((one.path, one.is_symlink()) for one in os.scandir(path)),
    "glob": lambda *_: sorted(glob.glob("*/*")),
    "mkdir": lambda path, *_: os.mkdir(path),
    "makedirs": lambda path, *_: os.makedirs(path, exist_ok=True),
    "unlink": lambda path, *_: os.unlink(path),
    "rmdir": lambda path, *_: os.rmdir(path),
    "rmtree": lambda path, *_: shutil.rmtree(path),
    "rename": lambda path, other, _: os.rename(path, other),
    "copy": lambda path, other, _: shutil.copy2(path, other),
    "symlink": lambda path, other, _: os.symlink(other, path),
    **{call.__name__: call for call in (patch, append, save_atomically, through_descriptor, from_inside, copy_folder)},
}

if __name__ == "__main__":
    for folder in map(Path, sys.argv[1:]):
        os.chdir(folder)
        draw = random.Random(folder.name)
        for number in range(60):
            name = draw.choice(list(CALLS))
            paths = ["/".join(draw.choices(NAMES, k=draw.choice((1, 1, 2, 2, 3)))) for _ in range(2)]
            try:
                result = CALLS[name](*paths, f"text {number}")
            except OSError as error:
                result = "refused" if name == "rename" else type(error).__name__
            print(json.dumps([folder.name, name, paths, result]))
        print(json.dumps(everything(), sort_keys=True))
