kvrelay_library(load DEPS kvrelay_command kvrelay_worker absl::time CURL::libcurl)
kvrelay_program(kvrelay-load SOURCES main.cc DEPS kvrelay_load)
