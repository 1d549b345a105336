"""The check that keeps the portable packages within glibc 2.34 and GCC 11's runtime."""

import sys

import pytest
from support import run_tool

from harness.paths import ROOT
from harness.processes import run


def check(folder, library, version):
    """Checks a program that takes a function from `library`, at the symbol version `version`."""
    (folder / "bin").mkdir()
    (folder / "versions").write_text(f"{version} {{ global: novelty; }};")
    compile_c = ["gcc", "-shared", "-fPIC", "-nostdlib", "-xc", "-", "-xnone", "-o"]
    options = [f"-Wl,-soname,{library},--version-script=versions"]
    run_tool(*compile_c, "library", *options, stdin="void novelty() {}", cwd=folder)
    caller = "void novelty(); void call() { novelty(); }"
    run_tool(*compile_c, "bin/program", "library", stdin=caller, cwd=folder)
    return run(sys.executable, "-B", ROOT / "scripts/lib/portable/floor.py", folder)


@pytest.mark.parametrize(
    ("library", "version"),
    [("libc.so.6", "GLIBC_2.34"), ("libm.so.6", "GLIBC_2.4"), ("libstdc++.so.6", "GLIBCXX_3.4.29")],
)
def test_what_rhel_9_has_passes(library, version, tmp_path):
    assert check(tmp_path, library, version).returncode == 0


@pytest.mark.parametrize(
    ("library", "version"),
    [
        ("libc.so.6", "GLIBC_2.35"),
        ("libc.so.6", "GLIBC_ABI_DT_RELR"),
        ("libstdc++.so.6", "GLIBCXX_3.4.30"),
        ("libstdc++.so.6", "CXXABI_1.3.14"),
        ("libgcc_s.so.1", "GCC_12.0.0"),
    ],
)
def test_a_newer_version_is_refused_and_its_symbols_named(library, version, tmp_path):
    result = check(tmp_path, library, version)
    assert result.returncode == 1
    assert f"bin/program needs {version} (novelty)" in result.stderr


def test_a_library_that_is_neither_bundled_nor_on_every_machine_is_refused(tmp_path):
    result = check(tmp_path, "libssl.so.3", "OPENSSL_3.0.0")
    assert result.returncode == 1
    assert "needs libssl.so.3, which is not bundled" in result.stderr
