kvrelay_library(template DEPS kvrelay_text PkgConfig::utf8proc)
