kvrelay_library(net
  DEPS kvrelay_format kvrelay_proto kvrelay_server kvrelay_text OpenSSL::SSL ${GRPC_REFLECTION})
