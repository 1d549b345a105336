kvrelay_library(net DEPS kvrelay_format kvrelay_proto OpenSSL::SSL)
