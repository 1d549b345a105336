kvrelay_library(rpc
  SOURCES address.cc convert.cc grpc_setup.cc http_errors.cc http_server.cc state_proto.cc
  DEPS kvrelay_proto kvrelay_state kvrelay_text Boost::headers ${GRPC_REFLECTION})
