kvrelay_library(model SUBFOLDERS calibration families gguf quantized
                DEPS kvrelay_base kvrelay_format kvrelay_kernels absl::function_ref)
target_link_libraries(kvrelay_model PRIVATE kvrelay_cpu absl::cleanup OpenSSL::Crypto PkgConfig::xxhash)
