kvrelay_library(hub
  SOURCES cache.cc checksum.cc download.cc http.cc hub.cc model_id.cc options.cc
          partial_blob.cc progress.cc remote.cc
  DEPS kvrelay_base)
target_link_libraries(kvrelay_hub PRIVATE kvrelay_model kvrelay_text CURL::libcurl OpenSSL::Crypto)
