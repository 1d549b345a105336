#!/bin/sh
# Tests and measures kvrelay on GPU 0. --help says more.
PYTHONPATH=$(dirname "$(realpath "$0")")${PYTHONPATH:+:$PYTHONPATH} exec python3 -m gpu_check "$@"
