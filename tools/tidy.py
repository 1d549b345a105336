"""Runs clang-tidy on a build's units, skipping those that passed with the same contents."""

import argparse
import functools
import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def run(command: list[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, check=False)


@functools.cache
def digest_of(path: str) -> bytes:
    return hashlib.sha256(Path(path).read_bytes().replace(bytes(ROOT), b"")).digest()


@functools.cache
def tidy_version() -> str:
    return run(["clang-tidy", "--version"]).stdout.split("Host CPU")[0]


def cache_key(command: str) -> str:
    """A digest of all that decides the verdict, whichever folder the checkout is in."""
    words = shlex.split(command)
    output = words.index("-o")
    del words[output : output + 2]
    rule = run([*words, "-M"]).stdout.replace("\\\n", " ")
    flags = [word.replace(str(ROOT), "") for word in words if word != "-Werror"]
    key = hashlib.sha256(repr([tidy_version(), flags]).encode())
    for path in [str(ROOT / ".clang-tidy"), *shlex.split(rule)[1:]]:
        key.update(digest_of(path))
    return key.hexdigest()


def check(entry: dict[str, str], build_dir: Path, cache_dir: Path) -> bool:
    passed = cache_dir / cache_key(entry["command"])
    if passed.exists():
        return True
    # -w: the compiler's warnings are the build's business.
    result = run(["clang-tidy", "--quiet", "--extra-arg=-w", "-p", str(build_dir), entry["file"]])
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
        return False
    passed.touch()
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build-dir", type=Path, required=True)
    parser.add_argument("--cache-dir", type=Path, required=True)
    parser.add_argument("paths", type=Path, nargs="*", default=[ROOT], help="folders")
    args = parser.parse_args()
    args.cache_dir.mkdir(parents=True, exist_ok=True)

    def wanted(file: Path) -> bool:
        # The build folder mirrors the tree, and holds each folder's unit and others' code.
        if file.is_relative_to(args.build_dir.resolve()):
            file = ROOT / file.relative_to(args.build_dir.resolve())
        is_ours = not any(file.is_relative_to(ROOT / folder) for folder in ("cmake", "proto"))
        return is_ours and any(file.is_relative_to(path.resolve()) for path in args.paths)

    database = json.loads((args.build_dir / "compile_commands.json").read_text())
    entries = [entry for entry in database if wanted(Path(entry["file"]).resolve())]
    if not entries:
        parser.error("the build compiles no file under these paths")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda e: check(e, args.build_dir, args.cache_dir), entries))
    print(f"clang-tidy: {sum(results)} of {len(results)} units are clean")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
