"""Usage: fetch_source.py PROJECT FILE SHA256 FOLDER

Unpacks FILE, a project's source archive or wheel, as FOLDER. It comes from the package index that
pip is configured to use.

`pip download` would also run the project's build back end and fetch its build requirements. So
this borrows only pip's options and its HTTP session, which knows the user's proxies, certificates
and credentials.
"""

import hashlib
import html
import importlib
import io
import re
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path
from urllib.parse import urldefrag, urljoin


def download(project: str, file_name: str) -> bytes:
    command = importlib.import_module("pip._internal.commands").create_command("download")
    options, _ = command.parse_args([])
    for folder in options.find_links:
        if Path(folder, file_name).is_file():
            return Path(folder, file_name).read_bytes()

    session = command._build_session(options)
    for index in [] if options.no_index else [options.index_url, *options.extra_index_urls]:
        page = session.get(f"{index.rstrip('/')}/{project}/", headers={"Accept": "text/html"})
        for link in re.findall(r"""href=["']([^"']+)""", page.text if page.ok else ""):
            url = urldefrag(urljoin(page.url, html.unescape(link))).url
            if url.split("?")[0].endswith(f"/{file_name}"):
                response = session.get(url, headers={"Accept-Encoding": "identity"})
                response.raise_for_status()
                return bytes(response.content)
    raise OSError("no index of pip's offers it")


def unpack(file_name: str, archive: bytes, scratch: Path) -> Path:
    """Returns the folder in `scratch` that has the contents."""
    if file_name.endswith(".whl"):
        with zipfile.ZipFile(io.BytesIO(archive)) as wheel:
            wheel.extractall(scratch / "wheel")
        return scratch / "wheel"
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(scratch)
    return scratch / file_name.removesuffix(".tar.gz")


def main(project: str, file_name: str, sha256: str, folder: str) -> None:
    try:
        archive = download(project, file_name)
    except OSError as error:
        sys.exit(f"cannot fetch {file_name}: {error}; unpack a copy of it as {folder}")
    if (actual := hashlib.sha256(archive).hexdigest()) != sha256:
        sys.exit(f"{file_name} has the SHA-256 {actual}, not {sha256}")

    # The folder appears whole or not at all.
    target = Path(folder)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        contents = unpack(file_name, archive, Path(scratch))
        if not target.exists():
            contents.rename(target)


if __name__ == "__main__":
    main(*sys.argv[1:])
