kvrelay_library(load DEPS kvrelay_client kvrelay_flags absl::time CURL::libcurl)
kvrelay_program(kvrelay-load SOURCES main.cc DEPS kvrelay_load)
