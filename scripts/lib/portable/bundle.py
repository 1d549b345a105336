"""Usage: bundle.py FOLDER

Copies the shared libraries that the programs in FOLDER/bin need to FOLDER/lib, with their licences,
and makes the programs use the copies.

Each copy gets a new file name, and so does every symbol that it exports. The driver, an NCCL
plug-in or an NSS module may load the machine's own OpenSSL, Kerberos or zlib into the same process.
Under the old names, the loader would hand it our copy, or a mixture of the two.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import elf
import licences
from floor import HOST_LIBRARIES

PATCHELF = Path(sys.executable).with_name("patchelf")

# GCC 12 gave std::condition_variable::wait a new version, which differs only in letting
# pthread_cancel unwind through it. Nothing here cancels threads, and GCC 11's runtime lacks it.
CONDITION_WAIT = "_ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE"
NEW_WAIT_VERSION, OLD_WAIT_VERSION = "GLIBCXX_3.4.30", "GLIBCXX_3.4.11"


def find_libraries(programs: list[Path]) -> dict[str, Path]:
    """The file of each library that the programs load at start, directly or not, by its soname."""
    # A conda environment or the like must not stand in for the distribution's libraries.
    env = {name: value for name, value in os.environ.items() if not name.startswith("LD_")}
    listing = subprocess.check_output(["ldd", *programs], env=env, text=True)
    if missing := re.findall(r"(\S+) => not found", listing):
        sys.exit(f"cannot find {', '.join(sorted(set(missing)))}")
    return {name: Path(path) for name, path in re.findall(r"(\S+) => (.+) \(0x", listing)}


def private_name(soname: str) -> str:
    return soname.replace(".so", "-kvrelay.so", 1)


def patchelf(path: Path, *arguments: str | Path) -> None:
    subprocess.run([PATCHELF, *arguments, path], check=True)


def use_older_wait(file: elf.Elf) -> None:
    for need in file.version_needs:
        if need.version == NEW_WAIT_VERSION and need.symbols == {CONDITION_WAIT}:
            elf.replace_version(file.path, need, OLD_WAIT_VERSION)


def relink(file: elf.Elf, symbol_map: Path, search_path: str) -> None:
    """Makes a file refer to the bundled libraries and their symbols by the new names."""
    patchelf(file.path, "--rename-dynamic-symbols", symbol_map)
    arguments = ["--set-rpath", search_path]
    for soname in file.needed:
        if soname not in HOST_LIBRARIES:
            arguments += ["--replace-needed", soname, private_name(soname)]
    patchelf(file.path, *arguments)


def main(folder: Path) -> None:
    programs = [elf.read(path) for path in sorted(folder.glob("bin/*"))]
    found = find_libraries([program.path for program in programs])
    originals = {name: path for name, path in found.items() if name not in HOST_LIBRARIES}
    (folder / "lib").mkdir()
    libraries = [
        elf.read(shutil.copyfile(path, folder / "lib" / private_name(soname)))
        for soname, path in originals.items()
    ]
    licences.write(folder / "share/doc/kvrelay", {private_name(n): originals[n] for n in originals})

    # A name that the C or C++ runtime defines too, such as a template's instance, has to stay.
    symbols = {symbol for library in libraries for symbol in library.exports}
    for name in found.keys() & HOST_LIBRARIES:
        symbols -= elf.read(found[name]).exports

    for file in programs + libraries:
        use_older_wait(file)  # First, because patchelf moves what `file` gives the offsets of.
    with tempfile.NamedTemporaryFile("w") as symbol_map:
        symbol_map.writelines(f"{symbol} kvrelay.{symbol}\n" for symbol in sorted(symbols))
        symbol_map.flush()
        for program in programs:
            relink(program, Path(symbol_map.name), "$ORIGIN/../lib")
        for library in libraries:
            relink(library, Path(symbol_map.name), "$ORIGIN")
            patchelf(library.path, "--set-soname", library.path.name)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
