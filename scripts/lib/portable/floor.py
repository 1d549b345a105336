"""Usage: floor.py FOLDER

Fails if a file in FOLDER/bin or FOLDER/lib needs more of a machine than manylinux_2_34 promises:
glibc 2.34 and the C++ runtime of GCC 11, as on RHEL 9.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import elf

# These are never bundled. NVIDIA's libraries and NSS modules load into the same process, and were
# built for the machine's own.
HOST_LIBRARIES = frozenset(
    {
        "ld-linux-x86-64.so.2",
        "libc.so.6",
        "libdl.so.2",
        "libgcc_s.so.1",
        "libm.so.6",
        "libpthread.so.0",
        "libresolv.so.2",
        "librt.so.1",
        "libstdc++.so.6",
    }
)
NEWEST_VERSIONS = {"GLIBC": (2, 34), "GLIBCXX": (3, 4, 29), "CXXABI": (1, 3, 13), "GCC": (7, 0, 0)}


def is_old_enough(version: str) -> bool:
    """False as well for a version without a number, such as GLIBC_PRIVATE."""
    family, _, number = version.partition("_")
    parts = number.split(".")
    if family not in NEWEST_VERSIONS or not all(part.isdigit() for part in parts):
        return False
    return tuple(map(int, parts)) <= NEWEST_VERSIONS[family]


def problems(folder: Path) -> Iterator[str]:
    for path in sorted([*folder.glob("bin/*"), *folder.glob("lib/*")]):
        file, name = elf.read(path), path.relative_to(folder)
        for library in file.needed:
            if library not in HOST_LIBRARIES and not (folder / "lib" / library).exists():
                yield f"{name} needs {library}, which is not bundled"
        for need in file.version_needs:
            if need.library in HOST_LIBRARIES and not is_old_enough(need.version):
                yield f"{name} needs {need.version} ({', '.join(sorted(need.symbols))})"


if __name__ == "__main__":
    if lines := list(problems(Path(sys.argv[1]))):
        advice = "These would not run with glibc 2.34 and GCC 11's libstdc++. Build on Debian 12."
        sys.exit("\n".join([*lines, advice]))
