kvrelay_library(hub DEPS kvrelay_base)
target_link_libraries(kvrelay_hub PRIVATE kvrelay_format CURL::libcurl OpenSSL::Crypto)
