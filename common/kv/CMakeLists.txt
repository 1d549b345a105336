kvrelay_library(kv DEPS kvrelay_format PkgConfig::xxhash)
