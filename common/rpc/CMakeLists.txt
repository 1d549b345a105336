kvrelay_library(rpc
  SOURCES address.cc call_gate.cc convert.cc grpc_setup.cc http_connection.cc http_errors.cc
          http_server.cc key_file.cc listener.cc origins.cc peer_set.cc server_call.cc
          state_proto.cc tls.cc url.cc
  DEPS kvrelay_proto kvrelay_state kvrelay_text Boost::headers OpenSSL::SSL ${GRPC_REFLECTION})
