"""What an ELF file takes from shared libraries and offers to them."""

import struct
from dataclasses import dataclass
from pathlib import Path

from elftools.elf.elffile import ELFFile

_HIDDEN_VERSION_BIT = 0x8000


@dataclass(frozen=True)
class VersionNeed:
    """A symbol version, such as GLIBC_2.34, that a library must have for the file to load."""

    library: str
    version: str
    symbols: frozenset[str]
    entry_offset: int
    """Where its Elf64_Vernaux is in the file."""
    name_offset: int
    """Where the text of `version` is in the file."""


@dataclass(frozen=True)
class Elf:
    path: Path
    needed: list[str]
    exports: frozenset[str]
    version_needs: list[VersionNeed]


def read(path: Path) -> Elf:
    with path.open("rb") as stream:
        file = ELFFile(stream)
        dynamic = file.get_section_by_name(".dynamic")
        needed = [tag.needed for tag in dynamic.iter_tags("DT_NEEDED")]
        symbols = list(file.get_section_by_name(".dynsym").iter_symbols())
        # The absolute symbols are the names of versions.
        exports = {s.name for s in symbols if s["st_shndx"] not in ("SHN_UNDEF", "SHN_ABS")}
        needs = _version_needs(file, [symbol.name for symbol in symbols])
        return Elf(path, needed, frozenset(exports - {""}), needs)


def _version_needs(file: ELFFile, symbols: list[str]) -> list[VersionNeed]:
    section = file.get_section_by_name(".gnu.version_r")
    if section is None:
        return []
    symbols_by_index: dict[int, set[str]] = {}
    indices = struct.iter_unpack("<H", file.get_section_by_name(".gnu.version").data())
    for symbol, (index,) in zip(symbols, indices, strict=True):
        symbols_by_index.setdefault(index & ~_HIDDEN_VERSION_BIT, set()).add(symbol)

    needs = []
    library_offset = section["sh_offset"]
    for library, versions in section.iter_versions():
        offset = library_offset + library["vn_aux"]
        for version in versions:
            users = frozenset(symbols_by_index.get(version["vna_other"], ()))
            name_offset = section.stringtable["sh_offset"] + version["vna_name"]
            needs.append(VersionNeed(library.name, version.name, users, offset, name_offset))
            offset += version["vna_next"]
        library_offset += library["vn_next"]
    return needs


def replace_version(path: Path, need: VersionNeed, version: str) -> None:
    """Makes the file ask for `version` instead. The two names must be equally long."""
    assert len(version) == len(need.version)
    with path.open("r+b") as stream:
        stream.seek(need.name_offset)
        stream.write(version.encode())
        stream.seek(need.entry_offset)  # The entry starts with the hash of the name.
        stream.write(struct.pack("<I", _hash(version)))


def _hash(name: str) -> int:
    """The hash function of the System V ABI."""
    value = 0
    for byte in name.encode():
        value = (value << 4) + byte
        value = (value ^ ((value & 0xF0000000) >> 24)) & 0x0FFFFFFF
    return value
