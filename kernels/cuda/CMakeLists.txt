if(NOT KVRELAY_HAS_CUDA)
  kvrelay_library(cuda SOURCES absent.cc DEPS kvrelay_kernels)
  return()
endif()

# tests/cuda compiles the same sources with g++.
set(sources
  attention_check.cc ceilings.cc cublas.cc cublas_lt.cc cuda_attention.cc cuda_backend.cc cuda_expert_mixer.cc
  cuda_kv_store.cc cuda_matmul.cc cuda_matrix.cc cuda_recurrence.cc cuda_sampler.cc
  cuda_staging_buffer.cc cuda_state_store.cc cuda_store.cc device_address_space.cc devices.cc
  flashinfer_check.cc flashinfer_prompts.cc
  fp8_layout.cc fp8_multiplier.cc graph.cc pinned_pool.cc product_check.cc runtime.cc
  segment_planner.cc shared_library.cc survey.cc
  attention_merge.cu attention_plain.cu attention_warpgroups.cu attention_warps.cu byte_kernels.cu
  expert_kernels.cu kv_kernels.cu matrix_kernels.cu ops.cu product_fp8.cu product_streamed.cu
  product_tiled.cu product_wide.cu recurrence_convolution.cu recurrence_delta_rule.cu
  sampling_kernel.cu)
if(NCCL_INCLUDE_DIR)
  list(APPEND sources nccl_collectives.cc nccl_communicator.cc)
else()
  list(APPEND sources nccl_absent.cc)
endif()
list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
set_property(GLOBAL PROPERTY KVRELAY_CUDA_SOURCES ${sources})

kvrelay_library(cuda SOURCES ${sources} DEPS kvrelay_kernels)
# Each kernel file has its own block size under the same name, so only the host files form one unit.
list(FILTER sources INCLUDE REGEX "\\.cu$")
set_source_files_properties(${sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(kvrelay_cuda PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
if(NCCL_INCLUDE_DIR)
  target_include_directories(kvrelay_cuda SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
endif()
set(nvcc_flags --expt-relaxed-constexpr -Xptxas=--warn-on-spills)
if(KVRELAY_WERROR)
  list(APPEND nvcc_flags -Werror=all-warnings -Xptxas=--warning-as-error)
endif()
target_compile_options(kvrelay_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_flags}>")
target_compile_definitions(kvrelay_cuda PRIVATE KVRELAY_CUDA_LIBRARY_DIR="${CUDAToolkit_LIBRARY_DIR}")
# clang-tidy cannot follow nvcc's commands, and reads these sources as the emulation compiles them.
set_target_properties(kvrelay_cuda PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

# The emulation has a stand-in for this part. FlashInfer's kernel is a target of its own because it
# is not held to our warnings: it may spill registers.
if(TARGET flashinfer)
  add_library(flashinfer_kernel OBJECT flashinfer_kernel.cu)
  target_include_directories(flashinfer_kernel PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(flashinfer_kernel PRIVATE flashinfer)
  target_compile_options(flashinfer_kernel PRIVATE --expt-relaxed-constexpr)
  set_target_properties(flashinfer_kernel PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  target_sources(kvrelay_cuda PRIVATE $<TARGET_OBJECTS:flashinfer_kernel>)
else()
  target_sources(kvrelay_cuda PRIVATE flashinfer_absent.cc)
endif()
