kvrelay_library(chat DEPS kvrelay_template kvrelay_text PkgConfig::xxhash)
