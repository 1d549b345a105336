kvrelay_library(rpc
  SOURCES address.cc convert.cc grpc_setup.cc http_server.cc
  DEPS kvrelay_proto kvrelay_text Boost::headers ${GRPC_REFLECTION})
