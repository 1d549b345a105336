kvrelay_library(format SUBFOLDERS gguf torch DEPS kvrelay_base kvrelay_kernels)
target_link_libraries(kvrelay_format PRIVATE PkgConfig::xxhash)
# GCC vectorises the unpacking of codes only from -O3.
set_source_files_properties(gguf/types.cc PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
