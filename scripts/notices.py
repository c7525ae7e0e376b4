"""Prints the licence texts of the crates in Cloister's programs, for the release files."""

import json
import subprocess
from pathlib import Path

PLATFORM = "x86_64-unknown-linux-gnu"
NAMES = ("licen", "copying", "notice", "copyright")


def cargo(*words: str) -> str:
    return subprocess.run(["cargo", *words, "--locked"], check=True, stdout=subprocess.PIPE, text=True).stdout


tree = cargo("tree", "--workspace", "--exclude=xtask", "--edges=normal", "--prefix=none", f"--target={PLATFORM}")
linked = {tuple(line.split()[:2]) for line in tree.splitlines()}
packages = json.loads(cargo("metadata", "--format-version=1", f"--filter-platform={PLATFORM}"))["packages"]
users: dict[str, list[str]] = {}
for package in packages:
    if package["source"] and (package["name"], "v" + package["version"]) in linked:
        files = sorted(Path(package["manifest_path"]).parent.iterdir())
        texts = [it.read_text(errors="replace") for it in files if it.is_file() and it.name.lower().startswith(NAMES)]
        for text in texts or [f"Under {package['license']}; its package holds no copy of the text."]:
            users.setdefault(text.strip(), []).append(f"{package['name']} {package['version']}")
for text, names in users.items():
    print("=" * 80, ", ".join(names), "", text, "", sep="\n")
