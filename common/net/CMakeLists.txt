kvrelay_library(net DEPS kvrelay_format kvrelay_proto OpenSSL::SSL)
target_link_libraries(kvrelay_net PRIVATE PkgConfig::xxhash)
