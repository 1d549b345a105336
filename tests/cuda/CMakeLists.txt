find_package(Boost REQUIRED CONFIG COMPONENTS context)

# The back end's own sources, compiled by g++ for the emulation. As objects they come before any
# library, so a program that has them takes nothing from the real back end or from NVIDIA.
get_property(sources GLOBAL PROPERTY KVRELAY_CUDA_SOURCES)
add_library(cuda_emulated OBJECT ${sources} emulation/cublas.cc emulation/cublas_lt.cc
                                 emulation/device.cc emulation/flashinfer.cc emulation/memory.cc
                                 emulation/simt.cc emulation/streams.cc emulation/virtual_memory.cc)
if(NCCL_INCLUDE_DIR)
  target_sources(cuda_emulated PRIVATE emulation/nccl.cc emulation/nccl_collectives.cc)
  target_include_directories(cuda_emulated SYSTEM PUBLIC ${NCCL_INCLUDE_DIR})
endif()
kvrelay_unite(cuda_emulated)
# Each kernel file has its own constants and is compiled alone, as nvcc compiles it.
list(FILTER sources INCLUDE REGEX "\\.cu$")
set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(cuda_emulated SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
target_compile_definitions(cuda_emulated PUBLIC
  KVRELAY_SIMT_EMULATION="tests/cuda/emulation/simt.h" KVRELAY_CUDA_LIBRARY_DIR="")
# Kernels read memory through wider types, as nvcc allows. A GPU traps if that is misaligned.
target_compile_options(cuda_emulated PRIVATE
                       -fno-strict-aliasing -fsanitize=alignment -fsanitize-undefined-trap-on-error)
target_link_libraries(cuda_emulated PUBLIC kvrelay_kernels Boost::context ${CMAKE_DL_LIBS})
# The back end looks cuBLAS and NCCL up by name.
target_link_options(cuda_emulated INTERFACE -rdynamic)

# The contract suite of tests/kernels and what only a device has, under emulation and on a real GPU
# if there is one.
add_library(device_contract OBJECT backends.cc device_test.cc)
kvrelay_unite(device_contract)
target_link_libraries(device_contract PUBLIC kvrelay_bench GTest::gtest)
target_compile_options(device_contract PRIVATE -O0)
set(contracts kernel_contract device_contract)
set(on_any_gpu "*/cuda:CheckpointTest.*:QuantizedGpuTest.*:TensorParallelTest.*")
set(suites DivisorTest EmulationTest FenceTest FlashInferTest GpuEngineTest KvCodesTest ProductTest
           SegmentPlannerTest StepTest)
list(JOIN suites ".*:" suites)
kvrelay_test(cuda_emulated PREFIX Emulated. FILTER "${on_any_gpu}:${suites}.*"
  SOURCES checkpoint_test.cc emulation_test.cc engine_test.cc fence_test.cc flashinfer_test.cc
          kv_codes_test.cc product_test.cc segment_planner_test.cc step_test.cc
          tensor_parallel_test.cc
  DEPS cuda_emulated kvrelay_cpu kvrelay_test_checkpoints ${contracts})
kvrelay_test(cuda PREFIX Gpu. FILTER "${on_any_gpu}"
  SOURCES checkpoint_test.cc tensor_parallel_test.cc
          $<TARGET_OBJECTS:kernel_contract> $<TARGET_OBJECTS:device_contract>
  DEPS kvrelay_bench kvrelay_cpu kvrelay_cuda kvrelay_test_checkpoints)

# The check program is copied to machines that have nothing but NVIDIA's libraries. So it names
# archives, and not targets, which would bring their shared libraries. Debian has no archive of
# spdlog or Highway. So it gets its own log.cc, with spdlog's headers alone, and no_highway.cc.
set(archives bench engine runtime kv model format cpu cuda kernels base)
list(TRANSFORM archives REPLACE ".+" "$<TARGET_FILE:kvrelay_\\0>")
file(GLOB absl_archives "${absl_DIR}/../../libabsl_*.a")
kvrelay_program(kvrelay-gpu-check
  SOURCES check_main.cc no_highway.cc ${PROJECT_SOURCE_DIR}/common/base/log.cc
          $<TARGET_OBJECTS:kernel_contract> $<TARGET_OBJECTS:device_contract>
  DEPS -Wl,--start-group ${archives} ${absl_archives} -l:libcrypto.a -l:libutf8proc.a -l:libxxhash.a
       -Wl,--end-group GTest::gtest CUDA::cudart_static -static-libstdc++ -static-libgcc -s
       -Wl,--gc-sections)
target_compile_definitions(kvrelay-gpu-check PRIVATE FMT_HEADER_ONLY)
target_compile_options(kvrelay-gpu-check PRIVATE -O0)
target_include_directories(kvrelay-gpu-check PRIVATE ${PROJECT_SOURCE_DIR})

# A twin of a program that runs on the emulation, for the Python tests of this folder.
function(emulated_program name main)
  add_executable(${name}-emulated ${main})
  target_link_libraries(${name}-emulated PRIVATE cuda_emulated ${ARGN})
  set_target_properties(${name}-emulated PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
endfunction()

emulated_program(kvrelay ${PROJECT_SOURCE_DIR}/client/command/main.cc kvrelay_command)
emulated_program(kvrelay-decode ${PROJECT_SOURCE_DIR}/decode_service/main.cc kvrelay_decode_service)
emulated_program(kvrelay-prefill ${PROJECT_SOURCE_DIR}/prefill_service/main.cc kvrelay_prefill_service)
emulated_program(kvrelay-gpu-check check_main.cc ${contracts})
