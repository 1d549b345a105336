if(NOT KVRELAY_HAS_CUDA)
  kvrelay_library(cuda SOURCES absent.cc DEPS kvrelay_kernels)
  return()
endif()

# tests/cuda compiles the same sources with g++.
set(sources cuda_attention.cc cuda_backend.cc cuda_kv_store.cc cuda_matmul.cc cublas.cc runtime.cc
            attention_split.cu attention_tiles.cu kv_kernels.cu matrix_kernels.cu row_kernels.cu)
list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
set_property(GLOBAL PROPERTY KVRELAY_CUDA_SOURCES ${sources})

kvrelay_library(cuda SOURCES ${sources} DEPS kvrelay_kernels)
target_link_libraries(kvrelay_cuda PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
set(nvcc_flags --expt-relaxed-constexpr -Xptxas=--warn-on-spills)
if(KVRELAY_WERROR)
  list(APPEND nvcc_flags -Werror=all-warnings)
endif()
target_compile_options(kvrelay_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_flags}>")
target_compile_definitions(kvrelay_cuda PRIVATE KVRELAY_CUDA_LIBRARY_DIR="${CUDAToolkit_LIBRARY_DIR}")
# clang-tidy cannot follow nvcc's commands, and reads these sources as the emulation compiles them.
set_target_properties(kvrelay_cuda PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
