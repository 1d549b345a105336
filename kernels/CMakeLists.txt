kvrelay_library(kernels SUBFOLDERS reference)
# GCC vectorises a loop of unknown length only from -O3.
set_source_files_properties(dtype.cc quantized.cc PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
# It vectorises a comparison of floats only if that may not trap.
set_source_files_properties(quantize.cc calibrated_int4.cc PROPERTIES COMPILE_OPTIONS
                            "$<$<CONFIG:Release>:-O3>;-fno-trapping-math")

add_subdirectory(cpu)
add_subdirectory(cuda)
