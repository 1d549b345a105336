kvrelay_library(cpu DEPS kvrelay_kernels PkgConfig::hwy Threads::Threads)

# Compiles the inner loops for one of Highway's targets, as the list of KernelTables `table`.
function(kvrelay_cpu_target name table highway_target)
  add_library(kvrelay_cpu_${name} OBJECT simd/kernels.cc)
  target_link_libraries(kvrelay_cpu_${name} PRIVATE kvrelay_kernels PkgConfig::hwy)
  target_compile_definitions(kvrelay_cpu_${name} PRIVATE
    HWY_COMPILE_ONLY_STATIC HWY_BASELINE_TARGETS=${highway_target}
    KVRELAY_KERNEL_NAME="${name}" KVRELAY_KERNEL_TABLE=${table})
  target_sources(kvrelay_cpu PRIVATE $<TARGET_OBJECTS:kvrelay_cpu_${name}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  kvrelay_cpu_target(avx512 kAvx512Kernels HWY_AVX3)
  kvrelay_cpu_target(avx2 kAvx2Kernels HWY_AVX2)
  kvrelay_cpu_target(ssse3 kSsse3Kernels HWY_SSSE3)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  kvrelay_cpu_target(neon kNeonKernels HWY_NEON)
  # Scheduling before register allocation makes GCC spill the tiles' sums.
  target_compile_options(kvrelay_cpu_neon PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
else()
  message(FATAL_ERROR "The CPU kernels need x86-64 or 64-bit Arm, not ${CMAKE_SYSTEM_PROCESSOR}")
endif()
