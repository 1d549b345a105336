"""Two C++ types of one name break the one-definition rule, and the linker silently picks one."""

import re
from collections import defaultdict

from harness.paths import ROOT

FOLDERS = ["bench", "client", "common", "decode_service", "kernels", "prefill_service"]
DEFINITION = re.compile(r"(?:class|struct|enum class|enum) (\w+)(?: final)? [{:]")


def types_in(source):
    """The qualified names of the types that formatted source defines in named namespaces."""
    namespaces = []
    for line in source.splitlines():
        if opened := re.match(r"(?:inline )?namespace ([\w:]*) ?\{(?: +//.*)?$", line):
            namespaces.append(opened[1])
        elif line.startswith("}  // namespace"):
            namespaces.pop()
        elif (defined := DEFINITION.match(line)) and all(namespaces):
            yield "::".join([*namespaces, defined[1]])


def test_no_two_files_define_a_type_of_the_same_name():
    files = defaultdict(list)
    for folder in FOLDERS:
        for path in (ROOT / folder).rglob("*"):
            if path.suffix in (".h", ".cc", ".cu"):
                for name in types_in(path.read_text()):
                    files[name].append(str(path.relative_to(ROOT)))
    assert files["kvrelay::Engine"] == ["common/engine/engine.h"]
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}
