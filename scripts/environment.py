"""Prints the path of a Python that has fusednorm's requirements and those of the named extras.

That is this Python if it has them all. Otherwise it is a virtual environment under build/, which
borrows this Python's packages if a recent torch is among them, and gets the rest from pip. This
Python's own packages are never changed, and pip runs only when something is missing.

With --oldest, torch is the oldest release that pyproject.toml allows.

Usage: python scripts/environment.py [--oldest] [EXTRA ...]
"""

import ast
import hashlib
import re
import site
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def requirements(extras: list[str]) -> list[str]:
    """From pyproject.toml, by pattern because Python 3.10 has no TOML reader."""
    text = (ROOT / "pyproject.toml").read_text()
    found = []
    for key in ("dependencies", *extras):
        listed = re.search(rf"^{re.escape(key)} = (\[[^\]]*\])", text, re.MULTILINE)
        if listed is None:
            sys.exit(f"pyproject.toml has no extra named {key!r}")
        found += ast.literal_eval(listed[1])
    return list(dict.fromkeys(found))


def installed(requirement: str, folders: list[str]) -> str | None:
    """The version in `folders` that meets "name", "name>=version" or "name==version", if any."""
    name, relation, oldest = (re.split("([>=]=)", requirement) + ["", ""])[:3]
    package = next(iter(metadata.distributions(name=name, path=folders)), None)
    if package is None or release(package.version) < release(oldest):
        return None
    is_newer = release(package.version)[: len(release(oldest))] != release(oldest)
    return None if relation == "==" and is_newer else package.version


def release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def prepare(wanted: list[str]) -> str:
    if all(installed(requirement, sys.path) for requirement in wanted):
        return sys.executable

    wanted_torch = next(name for name in wanted if name.startswith("torch"))
    torch = installed(wanted_torch, sys.path)
    key = hashlib.sha256(
        repr((sys.prefix, sys.version, torch or wanted_torch)).encode()
    ).hexdigest()[:8]
    home = ROOT / "build" / f"venv-{key}"
    python = str(home / "bin" / "python")
    own = sysconfig.get_path("purelib", "posix_prefix", {"base": str(home)})
    borrowed = site.getsitepackages() if torch else []
    if torch and site.ENABLE_USER_SITE:
        borrowed.insert(0, site.getusersitepackages())

    link = Path(own, "borrowed.pth")  # Written last, so it also marks a finished environment.
    if not link.exists():
        print(f"Making a virtual environment in {home}", file=sys.stderr)
        venv.create(home, clear=True, symlinks=True, with_pip=True)
        if installed("setuptools", [own]):  # Python 3.11's old one would hide the borrowed one.
            subprocess.run([python, "-m", "pip", "uninstall", "-qy", "setuptools"], check=True)
        link.write_text("".join(f"import site; site.addsitedir({path!r})\n" for path in borrowed))

    folders = [own, *borrowed]
    if missing := [name for name in wanted if not installed(name, folders)]:
        print(f"Installing {', '.join(missing)} into {home}", file=sys.stderr)
        # Pinned, or a package that wants a newer torch would replace the one that is there.
        present = installed("torch", folders)
        pin = [f"torch=={present}"] if present else []
        command = [python, "-m", "pip", "install", "--quiet", "--no-compile", *missing, *pin]
        if subprocess.run(command, stdout=sys.stderr).returncode:
            sys.exit(f"pip could not install {', '.join(missing)}")
    return python


if __name__ == "__main__":
    names = requirements([extra for extra in sys.argv[1:] if extra != "--oldest"])
    if "--oldest" in sys.argv:
        names = [name.replace("torch>=", "torch==") for name in names]
    print(prepare(names))
