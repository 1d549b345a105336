find_package(Boost REQUIRED CONFIG COMPONENTS context)

# The back end's own sources, compiled by g++ for the emulation. As objects they come before any
# library, so a program that has them takes nothing from the real back end or from NVIDIA.
get_property(sources GLOBAL PROPERTY KVRELAY_CUDA_SOURCES)
add_library(cuda_emulated OBJECT ${sources} emulation/cublas.cc emulation/cudart.cc emulation/simt.cc)
list(FILTER sources INCLUDE REGEX "\\.cu$")
set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX)
target_include_directories(cuda_emulated SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
target_compile_definitions(cuda_emulated PUBLIC
  KVRELAY_SIMT_EMULATION="tests/cuda/emulation/simt.h" KVRELAY_CUDA_LIBRARY_DIR="")
# Kernels read memory through wider types, as nvcc allows.
target_compile_options(cuda_emulated PRIVATE -fno-strict-aliasing)
target_link_libraries(cuda_emulated PUBLIC kvrelay_kernels Boost::context ${CMAKE_DL_LIBS})
# The back end looks cuBLAS up by name.
target_link_options(cuda_emulated INTERFACE -rdynamic)

# The contract suite of tests/kernels, under emulation and on a real GPU if there is one.
kvrelay_test(cuda_emulated PREFIX Emulated. FILTER "*/cuda:EmulationTest.*:FenceTest.*"
  SOURCES backends.cc emulation_test.cc DEPS cuda_emulated kernel_contract)
kvrelay_test(cuda PREFIX Gpu. FILTER "*/cuda" SOURCES backends.cc DEPS kvrelay_cuda kernel_contract)

foreach(role decode prefill)
  add_executable(kvrelay-${role}-emulated ${PROJECT_SOURCE_DIR}/${role}_service/main.cc)
  target_link_libraries(kvrelay-${role}-emulated PRIVATE cuda_emulated kvrelay_${role}_service)
  set_target_properties(kvrelay-${role}-emulated PROPERTIES
                        RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
endforeach()
kvrelay_test(cuda_workers SOURCES workers_test.cc DEPS kvrelay_client)
add_dependencies(cuda_workers_test kvrelay-decode kvrelay-prefill kvrelay-decode-emulated kvrelay-prefill-emulated)
