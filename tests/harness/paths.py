"""Where the repository, the programs under test and the test models are."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# KVRELAY_BIN_DIR selects another build, such as one with sanitizers.
BIN = Path(os.environ.get("KVRELAY_BIN_DIR") or ROOT / "build/bin").resolve()
DATA = ROOT / "tests/data"
TINY = ROOT / "models/tiny"
