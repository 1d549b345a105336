kvrelay_library(format SUBFOLDERS torch DEPS kvrelay_kv kvrelay_model)
target_link_libraries(kvrelay_format PRIVATE PkgConfig::xxhash)
