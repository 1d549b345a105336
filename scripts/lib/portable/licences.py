"""Gathers the licences of the bundled libraries from the Debian packages that they came from."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

COMMON_LICENCES = Path("/usr/share/common-licenses")

INTRODUCTION = """\
The files in lib/ are Debian's builds of the libraries below. Their code is unchanged, but their
file names, symbol names, symbol versions and search paths were edited by kvrelay's
scripts/lib/portable/bundle.py.

The licence of each is in licences/PACKAGE. Where that refers to /usr/share/common-licenses, the
text is in licences/common. On Debian, `apt-get source SOURCE=VERSION` fetches a library's source.
To use another build of a library, install it and run `scripts/package portable` in kvrelay's
source.

FILE PACKAGE SOURCE=VERSION
"""


def package_of(library: Path) -> str:
    # /lib is a link to /usr/lib, and dpkg knows each file under only one of the two.
    path = str(library.resolve())
    for spelling in path, path.removeprefix("/usr"):
        search = subprocess.run(["dpkg-query", "-S", spelling], capture_output=True, text=True)
        if search.returncode == 0:
            return search.stdout.partition(": ")[0]
    sys.exit(f"{library} is from no Debian package, so its licence is unknown")


def write(doc_folder: Path, libraries: dict[str, Path]) -> None:
    """`libraries` maps the name of each bundled file to its original."""
    folder = doc_folder / "licences"
    (folder / "common").mkdir(parents=True)
    rows = []
    for name, original in sorted(libraries.items()):
        fields = "${Package} ${source:Package}=${source:Version}"
        query = ["dpkg-query", "-W", "-f", fields, package_of(original)]
        package, source = subprocess.check_output(query, text=True).split()
        shutil.copyfile(f"/usr/share/doc/{package}/copyright", folder / package)
        rows.append(f"{name} {package} {source}\n")
    (doc_folder / "bundled-libraries.txt").write_text(INTRODUCTION + "".join(rows))

    texts = [path.read_text(errors="replace") for path in folder.iterdir() if path.is_file()]
    cited = set(re.findall(r"common-licenses/([\w.-]*\w)", "".join(texts)))
    for licence in COMMON_LICENCES.iterdir():
        if licence.name in cited:
            shutil.copyfile(licence, folder / "common" / licence.name)
