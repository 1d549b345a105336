kvrelay_library(model DEPS kvrelay_base kvrelay_format kvrelay_kernels absl::function_ref)
target_link_libraries(kvrelay_model PRIVATE absl::cleanup OpenSSL::Crypto PkgConfig::xxhash)
