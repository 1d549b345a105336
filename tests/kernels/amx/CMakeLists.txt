# The products' contract, with AMX's instructions emulated. The code around them needs AVX-512.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  kvrelay_library(emulated_amx SOURCES emulated_amx.cc DEPS kvrelay_cpu PkgConfig::hwy)
  target_compile_definitions(kvrelay_emulated_amx PRIVATE
                             HWY_COMPILE_ONLY_STATIC HWY_BASELINE_TARGETS=HWY_AVX3)
  kvrelay_test(amx SOURCES amx_test.cc DEPS kernel_contract kvrelay_emulated_amx
               FILTER "*Matrix*:*QuantizedProduct*:*Amx*")
endif()
