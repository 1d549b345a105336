kvrelay_library(kernels SOURCES dtype.cc mapped_memory.cc reference/reference_attention.cc
                reference/reference_backend.cc reference/self_check.cc)
# GCC vectorises a loop of unknown length only from -O3.
set_source_files_properties(dtype.cc PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)

add_subdirectory(cpu)
