kvrelay_library(hub DEPS kvrelay_base)
target_link_libraries(kvrelay_hub PRIVATE kvrelay_model kvrelay_text CURL::libcurl OpenSSL::Crypto)
