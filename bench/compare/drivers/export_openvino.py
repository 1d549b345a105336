"""Usage: export_openvino FORMAT SOURCE FOLDER. Writes a model in OpenVINO's format.

For the format "16-bit" the source is a checkpoint, whose weights keep their type. For one of NNCF's
modes, such as "int8_sym", the source is that 16-bit export.
"""

import json
import shutil
import sys
from pathlib import Path

MODEL_FILE = "openvino_model.xml"


def export(checkpoint: Path, folder: Path) -> None:
    from optimum.exporters.openvino import main_export
    from optimum.intel import OVConfig

    # Without a config, the exporter quantises models of a billion parameters or more.
    main_export(
        str(checkpoint), folder, task="text-generation-with-past", ov_config=OVConfig(dtype="auto")
    )


def compress(mode: str, source: Path, folder: Path) -> None:
    import nncf
    import openvino

    options = {}
    if mode.startswith("int4"):
        # NNCF's default group of 128 must divide every row, and it leaves the output layer in int8.
        config = json.loads((source / "config.json").read_text())
        widths = config["hidden_size"], config["intermediate_size"]
        group = next(size for size in (128, 64, 32) if all(width % size == 0 for width in widths))
        # It takes Qwen3.5's RoPE frequencies for a matrix, with rows of one. They stay as they are.
        advanced = nncf.AdvancedCompressionParameters(
            group_size_fallback_mode=nncf.GroupSizeFallbackMode.IGNORE
        )
        options = {"group_size": group, "all_layers": True, "advanced_parameters": advanced}
    model = openvino.Core().read_model(source / MODEL_FILE)
    model = nncf.compress_weights(model, mode=nncf.CompressWeightsMode(mode), **options)
    openvino.save_model(model, folder / MODEL_FILE, compress_to_fp16=False)
    shutil.copy(source / "config.json", folder)


if __name__ == "__main__":
    weight_format, source, folder = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    folder.mkdir()
    if weight_format == "16-bit":
        export(source, folder)
    else:
        compress(weight_format, source, folder)
