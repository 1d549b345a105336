kvrelay_library(format SUBFOLDERS torch DEPS kvrelay_base kvrelay_kernels)
target_link_libraries(kvrelay_format PRIVATE PkgConfig::xxhash)
