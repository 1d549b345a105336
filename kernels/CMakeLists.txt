kvrelay_library(kernels
  SOURCES backend.cc dtype.cc host_address_space.cc host_sampler.cc kv_rewrite.cc
          mapped_memory.cc page_memory.cc quantized.cc sampling_rules.cc
          reference/reference_attention.cc reference/reference_backend.cc reference/self_check.cc)
# GCC vectorises a loop of unknown length only from -O3.
set_source_files_properties(dtype.cc PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
# It vectorises a comparison of floats only if that may not trap.
set_source_files_properties(quantized.cc PROPERTIES COMPILE_OPTIONS
                            "$<$<CONFIG:Release>:-O3>;-fno-trapping-math")

add_subdirectory(cpu)
add_subdirectory(cuda)
