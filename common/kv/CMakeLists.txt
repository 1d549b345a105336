kvrelay_library(kv DEPS kvrelay_base kvrelay_kernels PkgConfig::xxhash)
